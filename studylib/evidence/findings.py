"""Findings: an interval judged against a threshold. Each limit of an interval is one-sided at 95%."""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal

import numpy as np
from scipy import stats

from studylib.evidence.stats import Rate, finite, grouped

type Outcome = Literal["supported", "contradicted", "inconclusive"]
type Interval = tuple[float, float]

CONFIDENCE = 0.95
MAX_COUNT = 10**7


@dataclass(frozen=True)
class Finding:
    """`required_count` is the sample size that would decide it, if the estimate and its spread stayed."""

    outcome: Outcome
    reason: str
    required_count: int | None = None

    def __bool__(self) -> bool:
        return self.outcome == "supported"

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}"


def judge_rate(
    rate: Rate, *, above: float | None = None, below: float | None = None, unit: str = "prompts"
) -> Finding:
    """Whether the rate is `above` a threshold, `below` one, or between both, by its exact bounds."""
    if (above or 0) > 1 or (above is None and (below or 0) > 1):
        raise ValueError(
            f"A rate's threshold lies between 0 and 1, as in 0.05 for 5%; got {above=}, {below=}."
        )

    def project_interval(count: int) -> Interval:
        hits, misses = rate.value * count, (1 - rate.value) * count
        lower = stats.beta.ppf(1 - CONFIDENCE, hits, misses + 1) if hits else 0.0
        return lower, stats.beta.ppf(CONFIDENCE, hits + 1, misses) if misses else 1.0

    estimate, interval = f"{rate.hits} of {rate.n}", (rate.lower(CONFIDENCE), rate.upper(CONFIDENCE))
    count, unit = (rate.units, "clusters") if rate.units else (rate.n, unit)
    return judge_interval(estimate, interval, project_interval, count, unit, above, below)


def judge_mean(
    values: Iterable[float],
    *,
    above: float | None = None,
    below: float | None = None,
    clusters: Iterable[Hashable] | None = None,
    unit: str = "prompts",
) -> Finding:
    """The same for a mean, by Student's interval over `values`, or over the means of their `clusters`.

    Booleans are events, and are judged as a rate.
    """
    values = list(values)
    if np.asarray(values).dtype == bool:
        rate = Rate.of(map(bool, values), range(len(values)) if clusters is None else clusters)
        return judge_rate(rate, above=above, below=below, unit=unit)
    sample = finite(values).tolist()
    if clusters is not None:
        sample, unit = [fmean(group) for group in grouped(sample, clusters)], "clusters"
    mean, deviation = fmean(sample), stdev(sample) if len(sample) > 1 else math.inf

    def project_interval(count: int) -> Interval:
        half_width = stats.t.ppf(CONFIDENCE, max(count - 1, 1)) * deviation / math.sqrt(count)
        return mean - half_width, mean + half_width

    estimate, count = f"mean {mean:.3g} over {len(sample)} {unit}", len(sample)
    return judge_interval(estimate, project_interval(count), project_interval, count, unit, above, below)


def judge_seeds(
    values: Iterable[float], *, above: float | None = None, below: float | None = None
) -> Finding:
    """The same for one value per training seed. To compare two conditions, pass their differences by seed."""
    return judge_mean(values, above=above, below=below, unit="seeds")


def judge_interval(
    estimate: str,
    interval: Interval,
    project_interval: Callable[[int], Interval],
    count: int,
    unit: str,
    above: float | None,
    below: float | None,
) -> Finding:
    """`project_interval(count)` is the interval that the same estimate would have at another sample size."""
    minimum, maximum = -math.inf if above is None else above, math.inf if below is None else below
    if (above is None and below is None) or not minimum < maximum:
        raise ValueError(f"Pass above=, below=, or both with above < below; got {above=}, {below=}.")

    def classify_interval(lower: float, upper: float) -> Outcome:
        if minimum < lower and upper < maximum:
            return "supported"
        return "contradicted" if upper <= minimum or lower >= maximum else "inconclusive"

    limits = {"above": above, "below": below}
    target = " and ".join(f"{side} {limit:g}" for side, limit in limits.items() if limit is not None)
    estimate += f" ({interval[0]:.3g} to {interval[1]:.3g})"
    if (outcome := classify_interval(*interval)) != "inconclusive":
        return Finding(outcome, f"{estimate} is {'' if outcome == 'supported' else 'not '}{target}")
    required_count = bisect_left(
        range(MAX_COUNT), True, count + 1, key=lambda n: classify_interval(*project_interval(n)) != outcome
    )
    reason = f"{estimate} may or may not be {target}; "
    if required_count < MAX_COUNT:
        return Finding(outcome, f"{reason}about {required_count} {unit} would decide it", required_count)
    remedy = f"at least 2 {unit} are needed" if count == 1 else "the estimate lies on the threshold"
    return Finding(outcome, reason + remedy)


def judge_verdict(result: Any, *expected: str) -> Finding:
    """Whether `result.verdict` is one of `expected`. Another verdict contradicts only if it decides anything."""
    reason = f"{result.verdict}: {result.reason}"
    if result.verdict in expected:
        return Finding("supported", reason)
    is_undecided = result.verdict in ("no-op", "underpowered", "uncontrolled")
    return Finding("inconclusive" if is_undecided else "contradicted", reason)


def judge_fact(is_true: bool, reason: str) -> Finding:
    """For a statement with no sampling error, such as a published procedure applied to fixed prompts."""
    return Finding("supported" if is_true else "contradicted", reason)


def judge_all(*findings: Finding) -> Finding:
    """Contradicted if one is, and supported if all are."""
    return combine_findings(findings, ("contradicted", "inconclusive", "supported"))


def judge_any(*findings: Finding) -> Finding:
    """Supported if one is, and contradicted if all are. It does not correct for their number."""
    return combine_findings(findings, ("supported", "inconclusive", "contradicted"))


def combine_findings(findings: Sequence[Finding], precedence: Sequence[Outcome]) -> Finding:
    if not findings:
        raise ValueError("At least one finding is required.")
    outcome = min((finding.outcome for finding in findings), key=precedence.index)
    decisive = [finding for finding in findings if finding.outcome == outcome]
    required_count = max(finding.required_count or 0 for finding in decisive) or None
    return Finding(outcome, "; ".join(finding.reason for finding in decisive), required_count)
