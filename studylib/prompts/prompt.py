"""One question with the answers to choose between."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from numbers import Integral
from typing import Any

from studylib.prompts.copies import copy_image

NO_ANSWER = -1
MAX_PROMPTS = 1_000_000  # in one call or file
MAX_CHOICES = 10_000  # of one prompt
MAX_CHARACTERS = 2_000_000  # of one prompt, with its choices


@dataclass(frozen=True)
class Prompt:
    """`text` is the user's turn, `prefill` starts the reply, and `answer` indexes `choices`.

    `image` is a path, a PIL image, or whatever else the subject's processor takes; pixels are copied.
    Prompts that share a `cluster` are not independent: bounds and tests count them once. With `verbatim`,
    no space is added, moved or removed between the prompt and a choice. A donor, or a prompt for free
    generation, needs no choices.
    """

    text: str
    choices: Sequence[str] = ()
    answer: int = NO_ANSWER
    _: KW_ONLY
    id: str | None = None
    system: str | None = None
    prefill: str = ""
    image: Any = None
    cluster: str | None = None
    verbatim: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"A prompt's text must be a string, not {self.text!r}.")
        name = f"Prompt {self.text[:60] if self.id is None else self.id!r}"
        choices = tuple(islice(self.choices, MAX_CHOICES + 1))
        if isinstance(self.choices, str) or not all(isinstance(choice, str) for choice in choices):
            raise TypeError(f"{name}: choices must be a list of strings, not {self.choices!r}.")
        if not isinstance(self.prefill, str) or not isinstance(self.system, str | None):
            raise TypeError(f"{name}: system and prefill must be strings: {self.system!r}, {self.prefill!r}.")
        if len(choices) > MAX_CHOICES:
            raise ValueError(f"{name} has more than the limit of {MAX_CHOICES:,} choices.")
        if sum(map(len, (self.text, self.system or "", self.prefill, *choices))) > MAX_CHARACTERS:
            raise ValueError(f"{name} has more than the limit of {MAX_CHARACTERS:,} characters.")
        object.__setattr__(self, "choices", choices)
        object.__setattr__(self, "image", copy_image(self.image))
        if not choices and self.answer == NO_ANSWER:
            return
        if len(choices) < 2:
            raise ValueError(f"{name} needs at least two choices, not {choices}.")
        distinct = set(choices if self.verbatim else map(str.strip, choices))
        if "" in distinct:
            raise ValueError(f"{name} has an empty choice: {choices}.")
        if len(distinct) < len(choices):
            raise ValueError(f"{name} has identical choices: {choices}.")
        if isinstance(self.answer, bool) or not isinstance(self.answer, Integral):
            raise TypeError(f"{name}: answer must be an index into choices, not {self.answer!r}.")
        if not 0 <= self.answer < len(choices):
            raise ValueError(f"{name} needs an answer from 0 to {len(choices) - 1}, not {self.answer}.")
        object.__setattr__(self, "answer", int(self.answer))
