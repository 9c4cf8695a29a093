"""Which tokens of a prompt an edit touches."""

import operator
import re
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from studylib.models.tokenization import PromptTokenizer, TokenizedPrompt

USAGE = 'Use "all", "last", token indices, one list of indices for each prompt, or span(text).'


@dataclass(frozen=True)
class Span:
    texts: str | tuple[str, ...]


@dataclass(frozen=True)
class Mask:
    """A boolean for each token. As a plain tuple, (True, False) would equal the indices (1, 0)."""

    values: tuple[bool, ...]


Positions = str | int | slice | Span | Mask | Sequence[int] | Sequence[Sequence[int] | slice | Mask]


def span(text: str | Sequence[str]) -> Span:
    """The tokens that overlap `text` in the user's turn, or failing that elsewhere; or one text for each prompt."""
    if isinstance(text, str):
        return Span(text)
    texts = tuple(text)
    if not all(isinstance(item, str) for item in texts):
        raise TypeError(f"span takes a string, or one for each prompt, not {reprlib.repr(texts)}.")
    return Span(texts)


def freeze_positions(positions: Positions) -> Positions:
    """Validate `positions` and return a deep copy that is immutable and hashable by value."""
    if isinstance(positions, Span):
        return span(positions.texts)
    if isinstance(positions, str):
        if positions not in ("all", "last"):
            raise ValueError(f"Unknown positions {positions!r}. {USAGE}")
        return positions
    value = _to_python(positions)
    if (entries := get_per_prompt_positions(value)) is None:
        return _freeze_indices(value)
    frozen = map(_freeze_indices, entries)
    return tuple((entry,) if isinstance(entry, int) else entry for entry in frozen)


def get_per_prompt_positions(positions: Positions | None) -> Sequence[Any] | None:
    """The entry for each prompt, or None if all prompts share `positions`."""
    if isinstance(positions, Span):
        return None if isinstance(positions.texts, str) else positions.texts
    value: Any = positions
    if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) or not len(value):
        return None
    return value if isinstance(_to_python(value[0]), slice | list | Mask) else None


def select_positions(positions: Positions, tokens: TokenizedPrompt, tokenizer: PromptTokenizer) -> np.ndarray:
    """Indices into the rendered prompt, in the order given. Negative positions count from its end."""
    indices = np.arange(len(tokens.ids))
    if isinstance(positions, str):
        if freeze_positions(positions) == "last":
            return indices[-1:]
        is_bos = np.array(tokens.ids) == tokenizer.tokenizer.bos_token_id
        return indices[~(is_bos & (indices == 0) if tokens.bos_delimits_turns else is_bos)]
    entries = get_per_prompt_positions(positions)
    entry: Any = positions if entries is None else entries[tokens.index]
    if isinstance(positions, Span):
        return _select_span(entry if entries else positions.texts, tokens, tokenizer)
    entry = _freeze_indices(entry)
    if isinstance(entry, Mask):
        if (length := len(entry.values)) != len(indices):
            raise ValueError(
                f"Prompt {tokens.id!r} has {len(indices)} tokens, but its positions mask has {length}."
            )
        return np.flatnonzero(entry.values)
    try:
        return np.atleast_1d(indices[list(entry) if isinstance(entry, tuple) else entry])
    except (IndexError, OverflowError):
        raise ValueError(
            f"Prompt {tokens.id!r} has {len(indices)} tokens, and no position {_to_python(entry)}."
        ) from None


def _to_python(value: Any) -> Any:
    """Convert arrays, tensors and other collections to lists, and their scalars to Python scalars."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else value


def _freeze_indices(value: Any) -> Any:
    """Validate the positions of one prompt, and return an int, a slice, a Mask or a tuple of ints."""
    value = _to_python(value)
    if isinstance(value, Mask):
        return value
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    items = [_to_python(item) for item in value] if isinstance(value, list) else [value]
    are_indices = all(type(item) is int for item in items)
    if are_indices and len(set(items)) == len(items):
        return tuple(items) if isinstance(value, list) else value
    if isinstance(value, list) and all(type(item) is bool for item in items):
        return Mask(tuple(items))
    if isinstance(value, list) and (are_indices or all(item in (0, 1) for item in items)):
        raise ValueError(
            f"positions {reprlib.repr(items)} is a 0/1 mask or has a repeated index. "
            "Pass each token index once, or a mask of booleans."
        )
    raise ValueError(f"Unknown positions {reprlib.repr(value)}. {USAGE}")


def _select_span(text: Any, tokens: TokenizedPrompt, tokenizer: PromptTokenizer) -> np.ndarray:
    matches = [match.span() for match in re.finditer(re.escape(text), tokens.text)] if text else []
    if not matches:
        raise ValueError(f"The span {text!r} does not occur in prompt {tokens.id!r}.")
    # Words of the template, such as "user", count only if the user's own turn has no match.
    turn = tokens.prompt.text.strip()
    turn_start = tokens.text.rfind(turn)
    matches = [(a, b) for a, b in matches if turn_start <= a and b <= turn_start + len(turn)] or matches
    character_mask: np.ndarray = np.zeros(len(tokens.text), bool)
    for start, end in matches:
        character_mask[start:end] = True
    offsets = tokenizer.get_offsets(tokens.text)
    prefix_length = len(tokens.ids) - len(offsets)  # a BOS that is not in the text
    return np.flatnonzero([character_mask[start:end].any() for start, end in offsets]) + prefix_length
