"""What one edit did to one per-prompt metric: the shift, its interval, its tests and its verdict."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from studylib.evidence.gate import BUILT_IN_BOUNDS, Gate
from studylib.evidence.records import Record, Reply, find_active_controls, get_cluster_indices
from studylib.evidence.stats import UNBOUNDED, ClusteredSample, compute_quantized_sign_flip_p

Verdict = Literal["no-op", "compensated", "null", "effect", "uncontrolled", "nonspecific", "underpowered"]
MIN_UNITS = 5  # independent prompts for `null` or `compensated`; `effect` needs as many at alpha=0.05
COMPENSATED_SHARE = 0.25
RATE_CONFIDENCE = 0.99  # at 0.95, a rate of twice the bound would be `null` in up to 1 of 650 studies
EXPONENTS = {"kl": 2}  # KL is quadratic in a small edit, so its tail is heavier than the other metrics'
NO_OP_CAUSES = {
    "silent": "had nothing to change (edit positions where the feature fires, or check the hook's site)",
    "lost": "lost the change to rounding (use float32 or a larger edit)",
    "noise": "moved no more than the noise floor (use float32, a larger edit or an earlier layer)",
}


def describe_no_op(records: Sequence[Record]) -> str:
    counts = Counter(r.status for r in records)
    causes = "; ".join(f"{n} {NO_OP_CAUSES[status]}" for status, n in sorted(counts.items(), reverse=True))
    return f"The edit passed the gate on none of {len(records)} prompts: {causes}."


def describe_missing_controls(count: int, gate: Gate, control_note: str) -> str:
    note = f": {control_note.rstrip('.')}" if control_note else ""
    return f"with {count} of the {gate.fewest_controls} controls needed{note}"


def compute_absolute_limit(sample: ClusteredSample) -> float:
    """The limit of an unbounded metric is approximate, so the heavier its tail, the higher the nominal level."""
    return sample.compute_upper_limit(confidence=0.975 if sample.exponent == 1 else 0.999)


def get_metric_names(records: Sequence[Record]) -> list[str]:
    """A reply has no margin, though format 1 stored 1 or -1 as one."""
    has_margin = not any(r.clean_margin is None or isinstance(r, Reply) for r in records)
    return ["margin"] * has_margin + list(records[0].metrics)


@dataclass(frozen=True, repr=False)
class MetricEffect:
    """Means are over all prompts, so one that the edit does not reach counts as a shift of zero."""

    name: str
    records: tuple[Record, ...]
    gate: Gate
    complete: bool = False
    control_note: str = ""
    family_size: int = 1

    def _get_values(self, kind: Literal["clean", "edited", "direct", "controls"]) -> np.ndarray:
        """[prompts], or [prompts, controls]. None becomes NaN."""
        if self.name == "margin":
            attribute = "control_margins" if kind == "controls" else f"{kind}_margin"
            return np.array([getattr(r, attribute) for r in self.records], float)
        return np.array([getattr(r.metrics[self.name], kind) for r in self.records], float)

    @cached_property
    def _clean_values(self) -> np.ndarray:
        return self._get_values("clean")

    @cached_property
    def _cluster_indices(self) -> np.ndarray:
        return get_cluster_indices(self.records)

    @property
    def _is_rate(self) -> bool:
        """Whether the values lie in [0, 1]: the top token, or a boolean score of generated text."""
        first = self.records[0]
        return self.name == "top1" or (isinstance(first, Reply) and bool(first.choices))

    def _build_sample(self, values: np.ndarray, rows: np.ndarray | slice = np.s_[:]) -> ClusteredSample:
        exponent = EXPONENTS.get(self.name, 1)
        return ClusteredSample.from_values(values[rows], self._cluster_indices[rows], exponent)

    @property
    def clean(self) -> float:
        return float(self._clean_values.mean())

    @property
    def edited(self) -> float:
        return self.clean + self.shift

    @cached_property
    def shifts(self) -> np.ndarray:
        """Edited minus clean, for each prompt."""
        return self._get_values("edited") - self._clean_values

    @cached_property
    def shift(self) -> float:
        return math.fsum(self.shifts) / len(self.shifts)

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The two-sided 95% interval of `shift`, over clusters."""
        support = (-1, 1) if self._is_rate else (0, math.inf) if self.name == "kl" else UNBOUNDED
        return self._build_sample(self.shifts).compute_interval(support)

    @property
    def opposing_share(self) -> float:
        """The share of prompts that move against the mean."""
        return float(np.mean(self.shifts * np.sign(self.shift) < 0))

    @cached_property
    def _direct_shifts(self) -> np.ndarray:
        return self._get_values("direct") - self._clean_values

    @property
    def direct_shift(self) -> float | None:
        """The shift if the edit acts on the logits by the direct path only. None at a block's output."""
        return None if np.isnan(shift := self._direct_shifts.mean()) else float(shift)

    @cached_property
    def bound(self) -> float | None:
        """The equivalence bound in the metric's units. A user metric has one only in `Gate.metric_bounds`."""
        if self.name not in BUILT_IN_BOUNDS:
            return self.gate.metric_bounds.get(self.name, self.gate.null_flip_rate if self._is_rate else None)
        scale = np.median(np.abs(self._clean_values)) if self.name == "margin" else 1
        return float(scale * getattr(self.gate, BUILT_IN_BOUNDS[self.name]))

    @cached_property
    def absolute_shifts(self) -> ClusteredSample:
        """Without the sign, as opposite shifts would cancel, and only over the tokens that the edit can reach."""
        arrived = np.array([r.status not in ("silent", "lost") for r in self.records])
        coverage = np.array([r.coverage if self.name in BUILT_IN_BOUNDS else 1 for r in self.records])
        return self._build_sample(
            np.abs(self.shifts) / np.where(coverage, coverage, 1), arrived & (coverage > 0)
        )

    @cached_property
    def absolute_limit(self) -> float:
        """An upper limit of the mean absolute shift, with at least 95% confidence."""
        if not (sample := self.absolute_shifts).sizes.size or sample.unit_count < MIN_UNITS:
            return math.inf
        return (
            sample.compute_upper_limit(1, RATE_CONFIDENCE)
            if self._is_rate
            else compute_absolute_limit(sample)
        )

    @cached_property
    def _control_table(self) -> np.ndarray:
        """Shifts as [prompts, active controls]."""
        return (
            self._get_values("controls")[:, find_active_controls(self.records)] - self._clean_values[:, None]
        )

    @cached_property
    def control_shifts(self) -> np.ndarray:
        """The mean shift under each control that counts. Exact sums keep ties with `shift` exact."""
        return np.array([math.fsum(column) / len(column) for column in self._control_table.T.tolist()])

    @property
    def p_controls(self) -> float:
        """The rank of the absolute mean shift among the controls'."""
        at_least = np.abs(self.control_shifts) >= abs(self.shift) * (1 - 1e-9)
        return (1 + int(at_least.sum())) / (1 + len(at_least))

    @cached_property
    def p_prompts(self) -> float:
        """A sign-flip test over clusters of the edit against the mean control, each in its own direction.

        It is two-sided, as the data chose the direction, but for KL, which can only rise.
        """
        if not self.shift:
            return 1.0
        controls = self._control_table @ np.sign(self.control_shifts) / max(1, len(self.control_shifts))
        excess = np.bincount(self._cluster_indices, self.shifts * np.sign(self.shift) - controls)
        p = compute_quantized_sign_flip_p(excess, 1e-6 * np.abs(self.shifts).max())
        return min(1.0, p if self.name == "kl" else 2 * p)

    @property
    def p_value(self) -> float:
        """Both tests must reject, so the larger p-value stands for the pair."""
        return 1.0 if self.p_controls == 1 else max(self.p_controls, self.p_prompts)

    @property
    def adjusted_p_value(self) -> float:
        """Bonferroni's, for the edits that were compared together."""
        return min(1.0, self.p_value * self.family_size)

    @property
    def verdict(self) -> Verdict:
        return self._judgement[0]

    @property
    def reason(self) -> str:
        """The ground for the verdict, in a sentence."""
        return self._judgement[1]

    @property
    def _is_compensated(self) -> bool:
        if self.direct_shift is None or self.bound is None or math.isinf(self.absolute_limit):
            return False
        direct = self._direct_shifts * np.sign(self.direct_shift)
        gaps = (direct - self.bound, *(COMPENSATED_SHARE * direct + sign * self.shifts for sign in (1, -1)))
        return all(gap.mean() > 0 and self._build_sample(gap).compute_interval()[0] > 0 for gap in gaps)

    @property
    def _is_nonzero(self) -> bool:
        return self.interval[0] > 0 or self.interval[1] < 0

    @property
    def is_within_bound(self) -> bool:
        """A rate that is shown to move is not, however small the move: its answers did change."""
        within = self.bound is not None and self.absolute_limit * (1 + 1e-6) <= self.bound  # no tie
        return within and not (self._is_rate and (self._is_nonzero or self._accepts_nothing))

    @property
    def _accepts_nothing(self) -> bool:
        return isinstance(self.records[0], Reply) and not (self._clean_values.any() or self.shifts.any())

    @cached_property
    def _judgement(self) -> tuple[Verdict, str]:
        gate, statuses = self.gate, Counter(r.status for r in self.records if r.passed)
        shifted = f"The shift is {self.shift:+.3g}"
        if self._is_compensated:  # an exact backup leaves the logits within the noise floor
            direct = f"the direct effect on the logits is {self.direct_shift:+.3g}"
            return "compensated", f"{shifted}, but {direct}: later components cancel most of it."
        if not statuses:
            return "no-op", describe_no_op(self.records)
        within = f"The mean absolute shift is at most {self.absolute_limit:.3g}, within the bound of"
        is_strong = statuses["strong"] >= max(1, gate.null_strong_share * statuses.total())
        if self.is_within_bound and (self.complete or is_strong):
            return "null", f"{within} {self.bound:.3g}."
        control_count = len(self.control_shifts)
        if self.p_value <= gate.alpha:
            return "effect", f"{shifted}, more than under {control_count} controls (p = {self.p_value:.3g})."
        if self._is_nonzero and control_count < gate.fewest_controls:
            missing = describe_missing_controls(control_count, gate, self.control_note)
            return "uncontrolled", f"{shifted}, {missing}."
        if self._is_nonzero:
            return (
                "nonspecific",
                f"{shifted}, not clearly more than under the controls (p = {self.p_value:.3g}).",
            )
        if self.is_within_bound:
            return "underpowered", f"{within} {self.bound:.3g}, but the edit was weak: try a larger dose."
        return "underpowered", f"{shifted}, not clearly different from zero. {self._describe_remedy()}"

    def _describe_remedy(self) -> str:
        if self.bound is None:
            return f"More prompts may decide it; null needs Gate(metric_bounds={{{self.name!r}: ...}})."
        if not (sample := self.absolute_shifts).sizes.size:
            return (
                'The edit comes after every token that the text scores: use positions="all", or give choices.'
            )
        if self._is_rate and self._accepts_nothing:
            return "The scoring function accepted no reply at all, so it may be unable to."
        if (mean := np.average(sample.means, weights=sample.sizes)) < self.bound:
            return f"More prompts may put it within the bound of {self.bound:.3g}."
        dose = "" if self.complete else " or a larger dose"
        return (
            f"Prompts move by {mean:.3g} on average, past the bound of {self.bound:.3g}; "
            f"more prompts{dose} may show a direction."
        )

    def summary(self) -> dict[str, Any]:
        names = (
            "verdict clean edited shift opposing_share direct_shift bound absolute_limit p_controls p_prompts"
        )
        return {name: getattr(self, name) for name in names.split()} | {"interval": list(self.interval)}

    def describe_shift(self) -> str:
        low, high = self.interval
        return f"{self.clean:.3g} -> {self.edited:.3g}, shift {self.shift:+.3g} ({low:+.3g} to {high:+.3g})"

    def __repr__(self) -> str:
        return f"{self.name} {self.describe_shift()}; {self.verdict}: {self.reason}"
