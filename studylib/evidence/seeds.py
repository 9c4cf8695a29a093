"""Comparisons of training conditions, in which one trained model counts as one observation."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import fmean, pstdev
from typing import Any, get_args

import numpy as np
from scipy import stats

from studylib.evidence.clusters import Clusters, Statistic
from studylib.evidence.curve import Curve
from studylib.evidence.stats import auc, finite

MAX_VALUE_COUNT = 200  # the exact test takes time in the fourth power of this


@dataclass(frozen=True)
class Delta:
    value: float
    p: float


def cliffs_delta(first: Sequence[float], second: Sequence[float]) -> Delta:
    """P(first > second) - P(first < second), with its two-sided permutation test, exact under ties too."""
    value, values, n = 2 * auc(first, second) - 1, [*first, *second], len(first)
    if len(values) > MAX_VALUE_COUNT:
        raise ValueError(f"The exact test takes at most {MAX_VALUE_COUNT} values, not {len(values)}.")
    ranks = (2 * stats.rankdata(values)).astype(int)  # doubled, as ties give halves
    subset_counts = np.zeros((n + 1, ranks.sum() + 1))  # by subset size and rank sum
    subset_counts[0, 0] = 1
    for rank in ranks:
        subset_counts[1:, rank:] += subset_counts[:-1, :-rank]
    distance = abs(np.arange(subset_counts.shape[1]) - n * (len(values) + 1))
    return Delta(
        value,
        min(
            1.0, float(subset_counts[n, distance >= distance[ranks[:n].sum()]].sum() / subset_counts[n].sum())
        ),
    )


def compute_dominance(first: Sequence[float], second: Sequence[float]) -> list[float]:
    """One value for each seed of two equally long samples, for an interval of Cliff's delta across seeds.

    Their mean is the delta, and their standard error is DeLong's, with the samples paired by seed.
    """
    signs = np.sign(np.subtract.outer(finite(first), finite(second)))
    return (signs.mean(axis=0) + signs.mean(axis=1) - signs.mean()).tolist()


def is_ascending(groups: Iterable[Sequence[float]]) -> bool:
    """Whether each group's mean is strictly above that of the one before."""
    return all(low < high for low, high in pairwise(finite(group).mean() for group in groups))


@dataclass(frozen=True, repr=False)
class Seeds:
    """For each training condition, the clusters that each seed's model answered."""

    runs: dict[str, list[Clusters]]

    def __post_init__(self) -> None:
        if not self.runs or not all(self.runs.values()):
            raise ValueError("Seeds needs at least one condition, and at least one run of each.")

    def values(self, statistic: Statistic) -> dict[str, list[float]]:
        return {name: [run.value(statistic) for run in runs] for name, runs in self.runs.items()}

    def means(self, statistic: Statistic) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.values(statistic).items()}

    def delta(self, statistic: Statistic, first: str, second: str) -> Delta:
        values = self.values(statistic)
        return cliffs_delta(values[first], values[second])

    def _get_defined_values(self) -> dict[str, dict[str, list[float]]]:
        tables: dict[str, dict[str, list[float]]] = {}
        for statistic in get_args(Statistic):
            with suppress(ValueError):
                tables[statistic] = self.values(statistic)
        return tables

    def summary(self) -> dict[str, Any]:
        return {
            statistic: {name: {"mean": fmean(v), "sd": pstdev(v)} for name, v in values.items()}
            | {
                f"{a} against {b}": vars(cliffs_delta(values[a], values[b]))
                for a, b in combinations(values, 2)
            }
            for statistic, values in self._get_defined_values().items()
        }

    def curves(self) -> list[Curve]:
        """The rates, the spread ratio if it exists, and the threshold sweep. Bars span the seeds."""
        tables = self._get_defined_values()

        def build_curve(title: str, unit: str, statistics: Sequence[str]) -> Curve:
            seeds = {name.replace("_", " "): tables[name].values() for name in statistics}
            lines = {name: [fmean(v) for v in values] for name, values in seeds.items()}
            spans = {name: [(min(v), max(v)) for v in values] for name, values in seeds.items()}
            return Curve(title, "", f"{unit}: mean and range of seeds", list(self.runs), lines, spans)

        curves = [build_curve("Flip rate and accuracy", "share", ("flips", "pair_flips", "accuracy"))]
        if "spread_ratio" in tables:
            curves.append(build_curve("Margin spread, within over between", "ratio", ("spread_ratio",)))
        sweeps = {
            name: np.mean([[rate.value for _, rate in run.sweep(9)] for run in runs], axis=0).tolist()
            for name, runs in self.runs.items()
        }
        shares = [i / 10 for i in range(1, 10)]
        return [*curves, Curve("Threshold sweep", "share of margins below it", "flip rate", shares, sweeps)]

    def __repr__(self) -> str:
        flips, accuracy = self.means("flips"), self.means("accuracy")
        rows = (f"{name}: flips {flips[name]:.3f}, accuracy {accuracy[name]:.3f}" for name in self.runs)
        return f"Seeds({'; '.join(rows)})"
