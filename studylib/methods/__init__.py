"""Experiments built from edits and measurements."""
