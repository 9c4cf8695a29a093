"""Decides whether a space separates a prompt from a choice."""

import re
import unicodedata

from studylib.prompts.prompt import Prompt

# Thai, Lao, Tibetan, Myanmar, Khmer, and Chinese and Japanese with their punctuation
UNSPACED_SCRIPT = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]"
)
# Clause punctuation (also Arabic and Devanagari), a unit after a number, or an operator after a space
SPACED_ENDING = re.compile(
    r"([.,;:?!%\u2026\u2030\u060c\u061b\u061f\u06d4\u0964]|\d[$\u00a2-\u00a5\u20a0-\u20bf+]|\w(\+\+|#)"
    r"| (=|==|->|=>|[+&*/<>\u00d7\u2013\u2014\u2192]))\Z"
)
SYMMETRIC_DELIMITERS = "\"'`*"
ATTACHED_CHOICE = re.compile(r"[.,;:?!%)\]}]+(\s|\Z)|['\u2019](s|d|m|t|re|ve|ll)\b")


def expects_space(text: str) -> bool:
    """Whether a word that follows `text` is written after a space."""
    if SPACED_ENDING.search(text[-4:]):
        return True
    stem = text.rstrip(SYMMETRIC_DELIMITERS)  # a delimiter closes if it follows the end of a word or clause
    if not stem or UNSPACED_SCRIPT.match(stem[-1]):
        return False
    if stem[-1] in ":," and text.endswith('"') and text.count('"') % 2:  # opens a JSON string
        return False
    category = unicodedata.category(stem[-1])
    return category[0] in "LMN" or category in ("Pe", "Pf", "So") or bool(SPACED_ENDING.search(stem[-4:]))


def join_choices(rendered: str, prompt: Prompt, *, starts_reply: bool) -> tuple[str, list[str]]:
    """Return the prompt's text and each choice's continuation of it.

    Tokenizers attach a space to the next word, so the separator belongs to the continuation.
    """
    if prompt.verbatim:
        return rendered, list(prompt.choices)
    text = rendered.rstrip(" ")
    typed_separator = rendered[len(text) :]
    separator = typed_separator or (" " if expects_space(text) else "")
    accepts_suffix = not typed_separator and not text.endswith(":")
    # Files written for base models have " Yes", but a chat reply starts without a space.
    choices = [choice.lstrip(" ") if starts_reply else choice for choice in prompt.choices]
    return text, [
        choice
        if choice[0].isspace() or (accepts_suffix and ATTACHED_CHOICE.match(choice))
        else separator + choice
        for choice in choices
    ]
