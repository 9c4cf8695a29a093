"""Bounds and tests."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from studylib.report.recompute.core import Node, part


def beta_cdf(x: float, a: float, b: float) -> float:
    """By the continued fraction of the incomplete beta function, on the side where it converges fast."""
    if mirrored := x > (a + 1) / (a + b + 2):
        x, a, b = 1 - x, b, a
    fraction = 1.0
    for m in reversed(range(30 + 4 * math.isqrt(int(a + b)))):
        even = x * (m + 1) * (b - m - 1) / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -x * (a + m) * (a + b + m) / ((a + 2 * m) * (a + 2 * m + 1))
        fraction = 1 + odd / (1 + even / fraction)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    tail = math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)
    return 1 - tail if mirrored else tail


def beta_quantile(p: float, a: float, b: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(48):
        middle = (low + high) / 2
        low, high = (middle, high) if beta_cdf(middle, a, b) < p else (low, middle)
    return (low + high) / 2


@part("Rate")
def rate_summary(node: Node) -> Node:
    """One-sided 95% Clopper-Pearson bounds on the independent units."""
    hits, n = node["hits"], node["n"]
    units = node["units"] or n
    fewest, most = hits * units // n, -(-hits * units // n)
    return {
        "hits": hits,
        "n": n,
        "lower": beta_quantile(0.05, fewest, units - fewest + 1) if fewest else 0.0,
        "upper": beta_quantile(0.95, most + 1, units - most) if most < units else 1.0,
    }


def by_cluster(values: Iterable[Any], records: Sequence[Node]) -> list[list[Any]]:
    clusters = defaultdict(list)
    for value, record in zip(values, records, strict=True):
        clusters[record["cluster"]].append(value)
    return list(clusters.values())


def rate_of(hits: Iterable[bool], records: Sequence[Node]) -> Node:
    """The summary of a rate with one hit or miss for each record."""
    clusters = by_cluster(hits, records)
    return rate_summary({"hits": sum(map(sum, clusters)), "n": len(records), "units": count_units(clusters)})


def sign_flip(differences: Sequence[int]) -> float:
    """The chance of a sum at least as large under random signs. Totals rarer than 1e-15 are dropped."""
    chances = {0: 1.0}
    for size, n in Counter(abs(d) for d in differences if d).items():
        log_all = math.lgamma(n + 1) - n * math.log(2)
        binomial = (math.exp(log_all - math.lgamma(k + 1) - math.lgamma(n - k + 1)) for k in range(n + 1))
        steps = [(size * (2 * k - n), chance) for k, chance in enumerate(binomial) if chance > 1e-15]
        spread: dict[int, float] = defaultdict(float)
        for total, before in chances.items():
            for step, chance in steps:
                spread[total + step] += before * chance
        chances = {total: chance for total, chance in spread.items() if chance > 1e-15}
    observed = sum(differences)
    return min(1.0, math.fsum(chance for total, chance in chances.items() if total >= observed))


def quantized_sign_flip(differences: Sequence[float], resolution: float) -> float:
    """The sign-flip test on 32 magnitudes, or its normal limit for more than 256 nonzero differences."""
    step = max(map(abs, differences)) / 32 + resolution
    levels = [level for difference in differences if (level := round(difference / step))]
    if len(levels) <= 256:
        return sign_flip(levels)
    return math.erfc(sum(levels) / math.hypot(*levels) / math.sqrt(2)) / 2


def count_units(clusters: Sequence[Sequence[Any]]) -> int:
    return sum(map(len, clusters)) ** 2 // sum(len(cluster) ** 2 for cluster in clusters)


def derive_upper_limit(
    clusters: list[list[float]], maximum: float, confidence: float = 0.975, exponent: int = 1
) -> float:
    """Gaffke's bound on the mean, from the beta distribution with its two moments."""
    if (units := count_units(clusters)) < 2:
        return maximum
    count, total = sum(map(len, clusters)), math.fsum(map(math.fsum, clusters))
    mean, means = total / count, [math.fsum(cluster) / len(cluster) for cluster in clusters]
    low = min(means)
    if maximum == math.inf:
        roots = (
            means if exponent == 1 else [max(0, x) ** (1 / exponent) for cluster in clusters for x in cluster]
        )
        middle = mean if exponent == 1 else math.fsum(roots) / count
        above, below = max(roots) - middle, middle - min(roots)
        maximum = (
            max(roots) + 2 * exponent * max(0, above - below) + 8 * (above + below) / (units - 1) ** 2
        ) ** exponent
    if maximum - low <= 1e-12 * abs(maximum):
        return maximum
    deleted = ((total - math.fsum(cluster)) / (count - len(cluster)) for cluster in clusters)
    jackknife = math.fsum((value - mean) ** 2 for value in deleted) * (len(clusters) - 1) / len(clusters)
    center = (units * mean + maximum) / (units + 1)
    squares = units * (jackknife * (units - 1) + (mean - center) ** 2) + (maximum - center) ** 2
    concentration = max(
        units + 1, (center - low) * (maximum - center) * (units + 1) * (units + 2) / squares - 1
    )
    a = concentration * (center - low) / (maximum - low)
    return low + (maximum - low) * beta_quantile(confidence, a, concentration - a)
