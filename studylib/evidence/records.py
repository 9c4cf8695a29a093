"""What is kept of each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from studylib.evidence.gate import Status


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """The prompt behind a record. One with no cluster shares a cluster with its exact repeats only."""

    id: str
    cluster: str
    text: str
    choices: tuple[str, ...]
    answer: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Score(Question):
    """One prompt with no edit. `log_probs` has one entry for each choice."""

    choice: int
    margin: float
    log_probs: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class MetricValues:
    """One metric on one prompt. `direct` is its value if the edit acts on the logits by the direct path only."""

    clean: float
    edited: float
    controls: tuple[float, ...] = ()
    direct: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Record(Question):
    """One prompt, clean and edited.

    `size` is the norm of the change that the residual stream received, over all tokens. `mass` is the clean
    probability of beginning a choice, over that of the likeliest token. Only a record of format 1 can
    be not `movable`. A control that changed nothing here has the choice None.

    Without `choices`, `answer` and every choice index are -1. There, and in generation, the margins are None.
    `metrics` holds every metric but the margin. In plain text, `coverage` is the share of the scored tokens
    that come after an edited one.
    """

    status: Status
    clean_choice: int
    edited_choice: int
    clean_margin: float | None
    edited_margin: float | None
    logit_delta: float
    reach: float
    noise: float
    floor: float
    size: float
    mass: float
    movable: bool = True
    control_choices: tuple[int | None, ...] = ()
    control_margins: tuple[float, ...] = ()
    direct_margin: float | None = None
    coverage: float = 1.0
    metrics: dict[str, MetricValues] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.status in ("weak", "strong")


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply(Record):
    """One prompt under free generation. The user's score is the metric "score"."""

    clean_text: str
    edited_text: str


def get_cluster_indices(records: Sequence[Question]) -> np.ndarray:
    """Each record's cluster, numbered from 0."""
    indices: dict[str, int] = {}
    return np.array([indices.setdefault(r.cluster, len(indices)) for r in records])


def find_active_controls(records: Sequence[Record]) -> list[int]:
    """The indices of the controls that changed something on at least half of the passing prompts."""
    columns = zip(*(r.control_choices for r in records if r.passed), strict=True)
    return [i for i, column in enumerate(columns) if 2 * column.count(None) <= len(column)]
