"""One mean shift as a share of another, from their values on the same prompts."""

import math

import numpy as np

from studylib.evidence.findings import Finding
from studylib.evidence.gate import InvalidIntervention
from studylib.evidence.metrics import MetricEffect
from studylib.evidence.records import get_cluster_indices
from studylib.evidence.stats import ClusteredSample


def is_valid_total(total: MetricEffect) -> bool:
    """Whether `total.shift` is further from zero than the gate's threshold plus two standard errors."""
    return bool(
        abs(total.shift) > total.gate.threshold + 2 * total.shifts.std() / math.sqrt(len(total.shifts))
    )


def compute_share[T: (float, np.ndarray)](shift: T, total: MetricEffect) -> T:
    if not is_valid_total(total):
        raise InvalidIntervention(
            f"There is no share of a total shift that is not clearly different from zero: {total.name} "
            f"{total.describe_shift()}. Use donors or references that move {total.name} in one direction."
        )
    return shift / total.shift


def judge_share(shifts: np.ndarray, total: MetricEffect, min_share: float) -> Finding:
    """Whether the share exceeds `min_share`, by the 95% interval of shifts - min_share * total over clusters."""
    if not is_valid_total(total):
        return Finding(
            "inconclusive", f"the total shift, {total.shift:+.3g}, is not clearly different from zero"
        )
    excess = (shifts - min_share * total.shifts) / total.shift
    low, high = ClusteredSample.from_values(excess, get_cluster_indices(total.records)).compute_interval()
    share = f"{shifts.mean() / total.shift:z.0%}"
    if low <= 0 <= high:
        return Finding("inconclusive", f"{share}, which may or may not be above {min_share:.0%}")
    outcome, side = ("supported", "above") if low > 0 else ("contradicted", "below")
    return Finding(outcome, f"{share}, clearly {side} {min_share:.0%}")  # type: ignore[arg-type]
