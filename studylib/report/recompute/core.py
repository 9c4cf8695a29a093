"""Derives this study's numbers again from its records, with the standard library alone.

Run it as `python -I -S recompute.py`. It exits non-zero on any mismatch.
"""

from collections.abc import Callable
from typing import Any

Node = dict[str, Any]
Part = Callable[[Node], Any]
PARTS: dict[str, Part] = {}


class Mismatch(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def part(kind: str) -> Callable[[Part], Part]:
    """Registers the function that derives the summary of the result class named `kind`."""

    def register(function: Part) -> Part:
        PARTS[kind] = function
        return function

    return register
