"""Which token is scored in which row of logits, and the sums from tokens to choices and prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MIN_REMAINDER = 1e-7  # of a choice's probability after its extensions are removed: float32 resolves no less


@dataclass(frozen=True, eq=False)
class Targets:
    """`answers` and `last_rows` are by prompt. The other arrays are by target, sorted by prompt and choice.

    The targets of a prompt without choices are its own tokens, as choice 0, and its answer is -1.
    Each of `extensions` is a prompt, a choice, and a longer choice whose tokens begin with that one's.
    """

    answers: np.ndarray
    last_rows: np.ndarray
    prompt: np.ndarray
    choice: np.ndarray
    row: np.ndarray
    token: np.ndarray
    extensions: Sequence[tuple[int, int, int]] = ()

    @property
    def has_choices(self) -> bool:
        return bool(self.answers[0] >= 0)

    @cached_property
    def row_count(self) -> int:
        return int(max(self.last_rows.max(), self.row.max(initial=0))) + 1

    @cached_property
    def choice_starts(self) -> np.ndarray:
        """The first target of each choice."""
        return np.flatnonzero(np.diff(self.prompt, prepend=-1) | np.diff(self.choice, prepend=-1))

    @cached_property
    def answer_starts(self) -> np.ndarray:
        starts = self.choice_starts
        is_answer = self.choice == self.answers[self.prompt]
        return starts[is_answer[starts]]

    def sum_by_choice(self, by_target: np.ndarray) -> np.ndarray:
        """From [runs, targets] to [runs, prompts, choices], padded with minus infinity."""
        starts = self.choice_starts
        sums = np.full((len(by_target), len(self.answers), self.choice.max() + 1), -np.inf)
        sums[:, self.prompt[starts], self.choice[starts]] = np.add.reduceat(by_target, starts, axis=1)
        return sums

    def compute_choice_log_probs(self, token_log_probs: np.ndarray) -> np.ndarray:
        """As `sum_by_choice`, but a choice excludes its extensions: "7" means 7 and not 70."""
        sums = self.sum_by_choice(token_log_probs)
        remainders = np.ones_like(sums)
        for prompt, shorter, longer in self.extensions:
            remainders[:, prompt, shorter] -= np.exp(sums[:, prompt, longer] - sums[:, prompt, shorter])
        return sums + np.log(remainders.clip(MIN_REMAINDER)) if self.extensions else sums

    def differentiate_choices(self, token_log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """By target, the gradient of one run's choice log-probabilities, summed with [prompts, choices] `weights`."""
        [sums], [log_probs] = (
            self.sum_by_choice(token_log_probs),
            self.compute_choice_log_probs(token_log_probs),
        )
        gradient = weights.astype(float)
        for prompt, shorter, longer in self.extensions:
            term = weights[prompt, shorter] * np.exp(sums[prompt, longer] - log_probs[prompt, shorter])
            gradient[prompt, [shorter, longer]] += term, -term
        return gradient[self.prompt, self.choice]

    def sum_rows_of_choices(self, by_row: np.ndarray, choice_mask: np.ndarray) -> np.ndarray:
        """For [runs, rows], each prompt's sum over the distinct rows that score the choices in `choice_mask`."""
        keys = self.prompt * self.row_count + self.row
        order = np.argsort(keys, kind="stable")
        pairs, starts = np.unique(keys[order], return_index=True)
        is_used = np.logical_or.reduceat(
            choice_mask[:, self.prompt[order], self.choice[order]], starts, axis=1
        )
        prompt, row = np.divmod(pairs, self.row_count)
        return np.add.reduceat(by_row[:, row] * is_used, np.flatnonzero(np.diff(prompt, prepend=-1)), axis=1)

    def find_targets(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every target in `rows`, which may repeat: its index into `rows`, and its own index."""
        order, starts = self._by_row
        counts = starts[rows + 1] - starts[rows]
        index = np.repeat(np.arange(len(rows)), counts)
        offsets = np.arange(len(index)) - (np.cumsum(counts) - counts)[index]
        return index, order[starts[rows][index] + offsets]

    @cached_property
    def _by_row(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.row, kind="stable")
        return order, np.searchsorted(self.row[order], np.arange(self.row_count + 1))
