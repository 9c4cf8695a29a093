"""How stable a model's answers are across wordings of one question."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, quantiles
from typing import Any, Literal

import numpy as np

from studylib.evidence.records import Score
from studylib.evidence.scores import Scores
from studylib.evidence.stats import Rate, finite


@dataclass(frozen=True)
class Cluster:
    """One question. Each tuple has an entry for each wording, and `rows` index the scored prompts."""

    id: str
    answer: str
    rows: tuple[int, ...]
    choices: tuple[str, ...]
    margins: tuple[float, ...]

    @property
    def flipped(self) -> bool:
        return len(set(self.choices)) > 1

    def select_pair(self) -> tuple[int, int]:
        """The rows of the median-margin wording with the majority answer, and of that with another answer.

        A stable cluster gives its least and its most confident wording, so that a transplant from the first
        to the second moves toward a flip.
        """
        mode = Counter(self.choices).most_common(1)[0][0]
        ranked = sorted(zip(map(abs, self.margins), self.rows, self.choices, strict=True))
        major, minor = ([row for _, row, c in ranked if (c == mode) == side] for side in (True, False))
        return (major[len(major) // 2], minor[len(minor) // 2]) if minor else (major[0], major[-1])


def find_choice(choice: str, choices: Sequence[str], prompt_name: str) -> int:
    """The index of `choice`, ignoring case and surrounding whitespace."""
    with suppress(ValueError):
        return [name.strip().casefold() for name in choices].index(choice.strip().casefold())
    raise ValueError(f"Prompt {prompt_name[:60]!r} has the choices {choices}, and no {choice!r}.")


Statistic = Literal["flips", "pair_flips", "accuracy", "spread_ratio"]

# What one cluster adds to each statistic: hits and trials for a rate, SD and mean for the spread ratio.
TERMS: dict[Statistic, Callable[[Cluster], tuple[float, float]]] = {
    "flips": lambda c: (c.flipped, 1),
    "pair_flips": lambda c: (
        (len(c.rows) ** 2 - sum(n * n for n in Counter(c.choices).values())) // 2,
        math.comb(len(c.rows), 2),
    ),
    "accuracy": lambda c: (c.choices.count(c.answer), len(c.rows)),
    "spread_ratio": lambda c: (float(np.std(c.margins)), float(np.mean(c.margins))),
}


def combine_terms(statistic: Statistic, terms: np.ndarray) -> np.ndarray:
    """From [..., clusters, 2]. The spread ratio is infinite where all the means are equal."""
    first, second = np.moveaxis(terms, -1, 0)
    if statistic != "spread_ratio":
        return first.sum(-1) / second.sum(-1)
    varies = np.ptp(second, axis=-1) > 0
    return np.divide(first.mean(-1), second.std(-1), out=np.full(varies.shape, np.inf), where=varies)


class ClusterStatistics:
    """The statistics of `Clusters` and `Audit`. Read flips beside accuracy: a constant answer never flips."""

    clusters: tuple[Cluster, ...]

    @property
    def flips(self) -> Rate:
        """Clusters that are not unanimous. It grows with the cluster size."""
        return self._get_rate("flips")

    @property
    def pair_flips(self) -> Rate:
        """Pairs of wordings, within a cluster, whose answers differ."""
        return self._get_rate("pair_flips")

    @property
    def accuracy(self) -> Rate:
        return self._get_rate("accuracy")

    @property
    def spread_ratio(self) -> float:
        """The mean SD of the margin within a cluster, over the SD of the clusters' means (both ddof 0)."""
        return self.value("spread_ratio")

    def value(self, statistic: Statistic) -> float:
        if (value := float(combine_terms(statistic, self._get_terms(statistic)))) == np.inf:
            raise ValueError("No spread ratio exists: it needs more clusters whose mean margins differ.")
        return value

    def interval(self, statistic: Statistic, *, resamples: int = 1000, seed: int = 0) -> tuple[float, float]:
        """The 95% percentile interval of a statistic, resampling whole clusters."""
        terms, rng = self._get_terms(statistic), np.random.default_rng(seed)
        values = combine_terms(statistic, terms[rng.integers(len(terms), size=(resamples, len(terms)))])
        low, high = np.percentile(values, [2.5, 97.5], method="inverted_cdf")
        return float(low), float(high)

    def flips_at(self, threshold: float) -> Rate:
        """The flip rate if the positive answer required a margin above `threshold`, instead of zero."""
        hits = sum(min(c.margins) <= threshold < max(c.margins) for c in self.clusters)
        return Rate(hits, len(self.clusters))

    def sweep(self, points: int = 9) -> list[tuple[float, Rate]]:
        """The flip rate at `points` quantiles of all margins, which makes it scale-invariant."""
        margins = [margin for cluster in self.clusters for margin in cluster.margins]
        return [(q, self.flips_at(q)) for q in quantiles(margins, n=points + 1, method="inclusive")]

    def _get_terms(self, statistic: Statistic) -> np.ndarray:
        return np.array([TERMS[statistic](cluster) for cluster in self.clusters])

    def _get_rate(self, statistic: Statistic) -> Rate:
        hits, sizes = self._get_terms(statistic).T
        return replace(Rate.of([], np.arange(len(sizes)).repeat(sizes).tolist()), hits=int(hits.sum()))

    def summary(self) -> dict[str, Any]:
        return {name: self._get_rate(name).summary() for name in ("flips", "pair_flips", "accuracy")}

    def __repr__(self) -> str:
        return f"clusters flipped {self.flips}; pairs flipped {self.pair_flips}; accuracy {self.accuracy}"


@dataclass(frozen=True, repr=False)
class Clusters(ClusterStatistics):
    """Stores each wording's choice and margin only."""

    clusters: tuple[Cluster, ...]

    def __post_init__(self) -> None:
        finite([margin for cluster in self.clusters for margin in cluster.margins])
        if singletons := [cluster.id for cluster in self.clusters if len(cluster.rows) < 2]:
            raise ValueError(
                f"Cluster {singletons[0]!r} has fewer than two wordings, so it cannot flip. "
                "Give the wordings of a question the same `cluster`."
            )

    @classmethod
    def of(cls, scores: Scores, positive: str = "yes") -> "Clusters":
        """Groups scores. A margin is the log-probability of `positive` minus that of the best other choice."""
        groups = defaultdict(list)
        for row, record in enumerate(scores.records):
            names, others = [choice.strip().casefold() for choice in record.choices], list(record.log_probs)
            margin = others.pop(find_choice(positive, record.choices, record.id)) - max(others)
            groups[record.cluster].append((names[record.answer], row, names[record.choice], margin))
        clusters = []
        for name, members in groups.items():
            answers, rows, choices, margins = zip(*members, strict=True)
            if len(set(answers)) > 1:
                raise ValueError(f"Cluster {name!r} has different right answers, so it is not one question.")
            clusters.append(Cluster(name, answers[0], rows, choices, margins))
        return cls(tuple(clusters))

    def select_wordings(self, indices: Sequence[int]) -> "Clusters":
        """Keeps the wordings at `indices` in each cluster."""
        if max(indices, default=0) >= (size := min(len(c.rows) for c in self.clusters)):
            raise ValueError(f"Index {max(indices)} is out of range for a cluster of {size} wordings.")

        def select[T](values: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(values[i] for i in indices)

        return Clusters(
            tuple(
                Cluster(c.id, c.answer, select(c.rows), select(c.choices), select(c.margins))
                for c in self.clusters
            )
        )

    def summary(self) -> dict[str, Any]:
        numbers = super().summary()
        with suppress(ValueError):
            numbers["spread_ratio"] = self.spread_ratio
        return numbers | {"sweep": [rate.hits for _, rate in self.sweep()]}


@dataclass(frozen=True, repr=False)
class Audit(ClusterStatistics):
    """Stores each wording's full record."""

    scores: Scores
    positive: str = "yes"

    @cached_property
    def clusters(self) -> tuple[Cluster, ...]:  # type: ignore[override]
        return Clusters.of(self.scores, self.positive).clusters

    @property
    def positive_share(self) -> float:
        return fmean(
            choice == self.positive.strip().casefold() for c in self.clusters for choice in c.choices
        )

    @property
    def mass(self) -> float:
        """The mean total probability of the choices. If it is low, the model would write something else."""
        return fmean(sum(map(math.exp, record.log_probs)) for record in self.scores.records)

    @property
    def pair_rows(self) -> list[list[int]]:
        """`select_pair` of each flipped cluster, by descending margin."""
        margins = {row: margin for c in self.clusters for row, margin in zip(c.rows, c.margins, strict=True)}
        return [sorted(c.select_pair(), key=lambda row: -margins[row]) for c in self.clusters if c.flipped]

    @property
    def pairs(self) -> list[tuple[Score, Score]]:
        return [(self.scores.records[a], self.scores.records[b]) for a, b in self.pair_rows]

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"positive_share": self.positive_share, "mass": self.mass}

    def __repr__(self) -> str:
        share = f"{self.positive_share:.0%} of answers are {self.positive!r}"
        return f"{super().__repr__()}; {share}; the choices hold {self.mass:.0%} of the probability"
