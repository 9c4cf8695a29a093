"""The dose ladder: raise an edit until it overturns answers, then test that dose on other prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from torch import Tensor

from studylib.edits.dictionary import Dictionary
from studylib.edits.features import ablate
from studylib.edits.vectors import steer
from studylib.engine.edit import Edit
from studylib.engine.subject import Subject
from studylib.evidence.effect import Effect
from studylib.evidence.ladder import Ladder, Rung, Trial
from studylib.prompts.prompt import Prompt


@dataclass(frozen=True)
class Split:
    """`target` prompts have wrong answers for the edit to convert; `collateral` ones should stay right."""

    target: Sequence[Prompt]
    collateral: Sequence[Prompt]

    def __post_init__(self) -> None:
        if not self.target or not self.collateral:
            raise ValueError("A split needs both target and collateral prompts.")


def feature_rungs(
    dictionary: Dictionary, ranked: Sequence[int], counts: Sequence[int] = (1, 2, 4, 8, 16, 32, 64)
) -> dict[str, Edit]:
    """Ablates the first k of the `ranked` features together, for each k in `counts`."""
    if not all(1 <= k <= len(ranked) for k in counts):
        raise ValueError(f"Each count must lie between 1 and the {len(ranked)} ranked features: {counts}.")
    return {f"top {k}": ablate(dictionary, ranked[:k]) for k in sorted(counts)}


def steering_rungs(
    layer: int, direction: Tensor, doses: Sequence[float] = (0.25, 0.5, 1, 2, 4, 8)
) -> dict[str, Edit]:
    """Adds each multiple of `direction` at the final token."""
    return {f"steer x{dose:g}": steer(layer, dose * direction, positions="last") for dose in sorted(doses)}


def climb(
    subject: Subject,
    rungs: Mapping[str, Edit],
    *,
    choose: Split,
    score: Split,
    controls: int = 20,
    enough: float = 0.5,
    text: Sequence[Prompt | str] = (),
) -> Ladder:
    """Takes `rungs` up to the first that gains `enough` accuracy on `choose`, and scores those on `score`.

    Reach above the margin is not enough to stop: the margins must have been crossed. Whatever made the
    edits, such as a ranking of features, must not have seen `score`. On the plain `text`, each edit is
    applied at every token, since one at the last token alone cannot change a text's loss.
    """
    if not rungs:
        raise ValueError("A ladder needs at least one rung.")
    if isinstance(text, str) or any(isinstance(item, Prompt) and item.choices for item in text):
        raise ValueError("text must be a list of strings, or of prompts without choices.")
    check_disjoint(choose, score)
    tried: dict[str, Trial] = {}
    # All rungs at once, as a clean pass for each would cost more than the rungs that turn out unneeded.
    arms = [subject.compare([*rungs.values()], p, controls=0) for p in (choose.target, choose.collateral)]
    for name, trial in zip(rungs, map(Trial, *arms), strict=True):
        tried[name] = trial
        if trial.gain >= enough:
            break
    edits = [rungs[name] for name in tried]
    targets = subject.compare(edits, score.target, controls=controls)
    collateral = subject.compare(edits, score.collateral, controls=0)
    side_effects: Sequence[Effect | None] = [None] * len(edits)
    if len(text):
        renamed = (
            replace(edit, name=f"{name}, at all positions") for name, edit in zip(tried, edits, strict=True)
        )
        side_effects = subject.compare([edit.with_positions("all") for edit in renamed], text, controls=0)
    return Ladder(tuple(map(Rung, tried, tried.values(), map(Trial, targets, collateral), side_effects)))


def check_disjoint(choose: Split, score: Split) -> None:
    def get_identities(prompt: Prompt) -> set[Any]:
        image = prompt.image if isinstance(prompt.image, str | PathLike) else id(prompt.image)
        return {prompt.cluster, (prompt.text, prompt.prefill, frozenset(prompt.choices), str(image))} - {None}

    seen = {name for prompt in (*choose.target, *choose.collateral) for name in get_identities(prompt)}
    for prompt in (*score.target, *score.collateral):
        if get_identities(prompt) & seen:
            raise ValueError(
                f"The question {prompt.text[:60]!r}, or its cluster, is in both splits. "
                "Score the ladder on prompts that played no part in choosing it."
            )
