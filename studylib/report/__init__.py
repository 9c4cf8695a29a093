"""Figures, the page and the standalone check, from records alone."""
