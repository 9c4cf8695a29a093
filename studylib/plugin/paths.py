"""Removes this machine's paths from claims and provenance, so that a study can be published."""

import os
import re
from pathlib import Path
from typing import Any

# The start of an absolute path. System directories are the same on every machine, so they count as text.
PATH_START = re.compile(r"""(?<![^\s=(\['"])(?:/(?!(?:bin|dev|etc|lib|proc|sys|usr)/)|[A-Za-z]:\\)""")
DIRECTORY_NAME = re.compile(r"[^/\\\n]{1,255}[/\\](?=\S)")


def redact_paths(value: Any) -> Any:
    """In the strings of a JSON value, replace each directory that exists on this machine by "..."."""
    if isinstance(value, dict):
        return {redact_paths(key): redact_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    pieces, copied_count = [], 0
    for root in PATH_START.finditer(value):
        end = root.end()
        while (name := DIRECTORY_NAME.match(value, end)) and os.path.isdir(value[root.start() : name.end()]):  # noqa: PTH112
            end = name.end()
        if end > root.end() and root.start() >= copied_count:
            pieces += [value[copied_count : root.start()], ".../"]
            copied_count = end
    return "".join([*pieces, value[copied_count:]])


def format_note_value(value: object) -> str:
    """Format a value that JSON cannot hold. An absolute path keeps only its last part."""
    return f".../{value.name}" if isinstance(value, Path) and value.is_absolute() else str(value)
