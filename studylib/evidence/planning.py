"""How many prompts and controls a study needs, and correction for testing many edits."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from studylib.evidence.answers import Change, Comparison
from studylib.evidence.effect import Effect
from studylib.evidence.gate import InvalidIntervention, check_shares
from studylib.evidence.metrics import (
    EXPONENTS,
    MIN_UNITS,
    RATE_CONFIDENCE,
    MetricEffect,
    compute_absolute_limit,
)
from studylib.evidence.stats import ClusteredSample, Rate

Method = Literal["holm", "fdr"]
MAX_HITS = 2000
MAX_SIMULATED_CLUSTERS = 100_000


def check_counts(**counts: int) -> None:
    for name, value in counts.items():
        if not (value >= 1 and value % 1 == 0):
            raise ValueError(f"{name} must be a whole number of at least 1, not {value}.")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, not {value}.")


def prompts_needed(
    bound: float,
    *,
    rate: float = 0.0,
    power: float = 0.8,
    confidence: float = 0.95,
    tests: int = 1,
    counted: float = 1.0,
    cluster_size: int = 1,
) -> int:
    """The fewest prompts for which `Rate.upper(confidence) < bound`, with chance `power` at the true `rate`.

    With `tests`, that many bounds hold together, each taken at 1 - (1 - confidence) / tests. `counted` is
    the expected share of prompts that pass the gate and on which the rate is defined. A cluster counts once.
    """
    check_shares(bound=bound, power=power, confidence=confidence)
    check_counts(tests=tests, cluster_size=cluster_size)
    if not 0 < counted <= 1:
        raise ValueError(f"counted must be a share above 0 and at most 1, not {counted}.")
    if not 0 <= rate < bound:
        raise ValueError(f"The true rate must be at least 0 and below the bound {bound}, not {rate}.")
    level = 1 - (1 - confidence) / tests
    hits = np.arange(MAX_HITS)
    # With `hits`, the bound holds once a rate of `bound` would have given one more, with chance `level`.
    sizes = hits + 1 + stats.nbinom.ppf(level, hits + 1, bound)
    enough = np.flatnonzero(stats.binom.cdf(hits, sizes, rate) >= power)
    if not enough.size:
        raise ValueError(f"The rate {rate} is too close to {bound}: it takes over {sizes[-1]:,.0f} prompts.")
    n = int(sizes[enough[0]])
    n += Rate(int(enough[0]), n).upper(level) >= bound  # an exact tie
    return math.ceil(round(n / counted, 6)) * cluster_size


def count_prompts_to_detect(
    shift: float,
    *,
    std: float,
    power: float = 0.8,
    alpha: float = 0.05,
    tests: int = 1,
    cluster_size: int = 1,
) -> int:
    """The prompts with which a metric's test across prompts finds `shift`, with chance `power`.

    `shift` is the excess over the controls, and `std` its standard deviation between clusters. This is the
    normal approximation for a two-sided test at alpha / tests, plus z^2 clusters for the sign-flip test.
    """
    check_positive(shift=abs(shift), std=std)
    check_shares(power=power, alpha=alpha)
    check_counts(tests=tests, cluster_size=cluster_size)
    z = stats.norm.isf(alpha / tests / 2)
    cluster_count = math.ceil((max(0, z + stats.norm.ppf(power)) * std / shift) ** 2 + z**2)
    return max(cluster_count, flips_needed(2 * tests, alpha=alpha)) * cluster_size


def count_prompts_to_bound(
    bound: float,
    *,
    mean: float,
    std: float,
    metric: str = "margin",
    power: float = 0.8,
    cluster_size: int = 1,
) -> int:
    """The prompts with which a metric's `absolute_limit` is within `bound`, with chance `power`.

    `mean` and `std` are those of the absolute shift between clusters. The limit has no closed form, so each
    candidate size, in steps of 10%, is tried on 400 seeded samples from a gamma distribution.
    """
    check_positive(bound=bound, mean=mean, std=std)
    check_shares(power=power)
    check_counts(cluster_size=cluster_size)
    if mean >= bound:
        raise ValueError(f"The mean absolute shift must be below the bound {bound}, not {mean}.")

    if metric == "top1":
        return prompts_needed(
            bound, rate=mean, power=power, confidence=RATE_CONFIDENCE, cluster_size=cluster_size
        )

    def has_power(size: int) -> bool:
        rng, clusters = np.random.default_rng(0), np.arange(size)
        samples = (
            ClusteredSample.from_values(
                rng.gamma((mean / std) ** 2, std**2 / mean, size), clusters, EXPONENTS.get(metric, 1)
            )
            for _ in range(400)
        )
        return bool(np.mean([compute_absolute_limit(sample) <= bound for sample in samples]) >= power)

    # In a smaller sample a very skewed distribution only seems bounded, as its tail is missing.
    smallest = min(max(MIN_UNITS, 3 * (std / mean) ** 2), MAX_SIMULATED_CLUSTERS + 1)
    candidates = np.ceil(np.exp(np.arange(np.log(smallest), np.log(MAX_SIMULATED_CLUSTERS), 0.1)) - 1e-9)
    if (index := bisect_left(candidates.astype(int), True, key=has_power)) == len(candidates):
        raise ValueError(f"A mean of {mean} with std {std} takes over {MAX_SIMULATED_CLUSTERS:,} clusters.")
    return int(candidates[index]) * cluster_size


def controls_needed(tests: int = 1, *, alpha: float = 0.05, discoveries: int = 1) -> int:
    """The fewest controls with which an edit can pass after correction, as p >= 1 / (1 + controls).

    Under method "fdr" fewer will do if as many as `discoveries` of the edits beat all their controls.
    """
    check_shares(alpha=alpha)
    check_counts(tests=tests, discoveries=discoveries)
    if discoveries > tests:
        raise ValueError(f"There cannot be {discoveries} discoveries among {tests} tests.")
    return math.ceil(round(tests / discoveries / alpha, 6)) - 1


def flips_needed(tests: int = 1, *, alpha: float = 0.05, discoveries: int = 1) -> int:
    """The fewest prompts (or clusters) whose answer must change, as p across prompts >= 2^-flips."""
    controls_needed(tests, alpha=alpha, discoveries=discoveries)
    return math.ceil(math.log2(tests / discoveries / alpha))


def adjust(p_values: Sequence[float], method: Method = "holm") -> list[float]:
    """Holm's method limits the chance of any false discovery, and Benjamini-Hochberg their share."""
    p = np.asarray(p_values, dtype=float)
    if p.ndim != 1 or not p.size or not ((p >= 0) & (p <= 1)).all():
        raise ValueError("Correction needs a list of at least one p-value, each from 0 to 1.")
    if method == "holm":
        order = np.argsort(p)
        adjusted = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))[np.argsort(order)]
    elif method == "fdr":
        adjusted = stats.false_discovery_control(p)
    else:
        raise ValueError(f"method must be 'holm' or 'fdr', not {method!r}.")
    # Rounded, so that a tie with alpha passes.
    return [min(1.0, float(f"{value:.12g}")) for value in adjusted]


@dataclass(frozen=True)
class Corrected:
    """One edit among many. `uncontrolled`: it beat every control, and only their number holds it back."""

    edit: str
    p: float
    adjusted: float
    outcome: Literal["effect", "uncontrolled", "not significant", "untested"]
    reason: str


def correct(
    effects: Sequence[Effect], *, change: Change = "flips", metric: str | None = None, method: Method = "holm"
) -> list[Corrected]:
    """Judges each effect as one of a family, at its gate's alpha. Pass every edit that was tried.

    The test is that of `metric` if one is named, else that of `change`. An edit without it has p = 1.
    """
    if change not in ("conversion", "damage", "flips"):
        raise ValueError(f"change must be 'conversion', 'damage' or 'flips', not {change!r}.")
    tests: dict[int, Comparison | MetricEffect] = {}
    for i, effect in enumerate(effects):
        if metric is not None and metric not in effect.metrics:
            raise ValueError(f"metric must be one of {list(effect.metrics)}, not {metric!r}.")
        with suppress(InvalidIntervention):
            if effect.passing:
                tests[i] = effect.against_controls(change) if metric is None else effect.metrics[metric]
    p, unlimited = [1.0] * len(effects), [1.0] * len(effects)
    for i, test in tests.items():
        p[i] = max(test.p_controls, test.p_prompts)
        exceeds_every_control = test.p_controls == 1 / (1 + len(effects[i].controls))
        unlimited[i] = test.p_prompts if exceeds_every_control else p[i]
    adjusted, best = adjust(p, method), adjust(unlimited, method)

    def judge(i: int, effect: Effect) -> Corrected:
        head, alpha = (effect.edit, p[i], adjusted[i]), effect.gate.alpha
        if i not in tests:
            return Corrected(*head, "untested", f"No prompt that passed the gate defines {metric or change}.")
        found = f"p = {p[i]:.3g} is {adjusted[i]:.3g} after correction for {len(effects)} tests"
        if adjusted[i] <= alpha:
            return Corrected(*head, "effect", f"{found}.")
        if best[i] <= alpha:
            needed = controls_needed(len(effects), alpha=alpha)
            short = f"with {len(effect.controls)} of the {needed} controls that a lone effect needs"
            return Corrected(*head, "uncontrolled", f"{found}, {short}.")
        return Corrected(*head, "not significant", f"{found}.")

    return [judge(i, effect) for i, effect in enumerate(effects)]
