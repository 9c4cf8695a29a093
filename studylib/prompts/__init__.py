"""Prompts, and the files that users bring. No torch."""
