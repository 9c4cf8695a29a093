"""Changed answers: their rates, their test against controls, and answer bias."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import numpy as np

from studylib.evidence.gate import InvalidIntervention
from studylib.evidence.records import Record, get_cluster_indices
from studylib.evidence.stats import Rate, sign_flip_p

Change = Literal["conversion", "damage", "flips"]
MIN_CONSTANT_CLUSTERS = 20  # to call a constant answer more than chance
MIN_BIAS_PROMPTS = 5
MIN_BIAS_SHARE = 0.9


def select_eligible(change: Change, records: Sequence[Record]) -> list[Record]:
    """A conversion needs a clean wrong answer, and damage a clean right one."""
    return [r for r in records if change == "flips" or (r.clean_choice == r.answer) == (change == "damage")]


def is_changed(change: Change, record: Record, choice: int | None) -> bool:
    if change == "conversion":
        return choice == record.answer
    return choice is not None and choice != record.clean_choice


def compute_rate(change: Change, records: Sequence[Record]) -> Rate:
    if not all(r.choices for r in records):
        raise InvalidIntervention(f"No {change} rate exists without choices. Read effect.metrics instead.")
    if not (eligible := select_eligible(change, records)):
        clean = "wrong" if change == "conversion" else "right"
        raise InvalidIntervention(
            f"No {change} rate exists: none of the {len(records)} prompts that count had a {clean} answer "
            "before the edit. Use prompts on which the model shows the behaviour."
        )
    return Rate.of((is_changed(change, r, r.edited_choice) for r in eligible), (r.cluster for r in eligible))


def find_constant_answer(records: Sequence[Record]) -> str | None:
    """The one answer that the model gives with and without the edit, though the right answers vary."""
    given = {r.choices[choice].strip() for r in records for choice in (r.clean_choice, r.edited_choice)}
    varied = 0.2 <= fmean(r.clean_choice == r.answer for r in records) <= 0.8
    enough = len({r.cluster for r in records}) >= MIN_CONSTANT_CLUSTERS
    return given.pop() if len(given) == 1 and varied and enough else None


def find_answer_bias(records: Sequence[Record]) -> str | None:
    """The answer that the edit favors whether it is right or wrong.

    Nearly all changed answers move to it, and where it is wrong the edited model gives it at no less than
    half the rate of those moves. An edit that only corrects a one-sided error fails the second condition.
    """
    moves = Counter(r.choices[r.edited_choice].strip() for r in records if r.edited_choice != r.clean_choice)
    [(favored, move_count)] = moves.most_common(1) or [("", 0)]
    if move_count < max(MIN_BIAS_PROMPTS, MIN_BIAS_SHARE * moves.total()):
        return None
    offered = [r for r in records if favored in map(str.strip, r.choices)]
    wrong = [r for r in offered if r.choices[r.answer].strip() != favored]
    error_count = sum(r.choices[r.edited_choice].strip() == favored for r in wrong)
    movable_count = sum(r.choices[r.clean_choice].strip() != favored for r in offered)
    indiscriminate = 2 * error_count * movable_count >= move_count * len(wrong)
    return (
        favored if error_count >= MIN_BIAS_PROMPTS and len(wrong) < len(offered) and indiscriminate else None
    )


@dataclass(frozen=True)
class Ungated:
    """Rates over all prompts, whether or not the edit reached them. They never support a verdict."""

    records: tuple[Record, ...] = field(repr=False)

    @property
    def conversion(self) -> Rate:
        return compute_rate("conversion", self.records)

    @property
    def damage(self) -> Rate:
        return compute_rate("damage", self.records)

    @property
    def flips(self) -> Rate:
        return compute_rate("flips", self.records)


@dataclass(frozen=True)
class Comparison:
    """An edit against its controls, on the `n` passing prompts where the change is defined.

    Conversions that `answer_bias` explains are no evidence, so their `p_prompts` is 1.
    """

    hits: int
    n: int
    control_hits: tuple[int, ...]
    p_controls: float
    p_prompts: float
    answer_bias: str | None = None

    @property
    def p(self) -> float:
        """Both tests must reject, so the larger p-value stands for the pair."""
        return max(self.p_controls, self.p_prompts)


def compare_answers(change: Change, passing: Sequence[Record], controls: Sequence[int]) -> Comparison:
    records, bias = select_eligible(change, passing), find_answer_bias(passing)
    changed = np.array([is_changed(change, r, r.edited_choice) for r in records])
    table = np.array([[is_changed(change, r, r.control_choices[i]) for i in controls] for r in records], int)
    hits, control_hits = int(changed.sum()), table.sum(0)
    excess = np.bincount(get_cluster_indices(records), changed * len(controls) - table.sum(1))
    explained = change == "conversion" and bias is not None
    return Comparison(
        hits,
        len(records),
        tuple(control_hits.tolist()),
        p_controls=(1 + int((control_hits >= hits).sum())) / (1 + len(controls)),
        p_prompts=1.0 if explained else sign_flip_p(excess.astype(int).tolist()),
        answer_bias=bias,
    )
