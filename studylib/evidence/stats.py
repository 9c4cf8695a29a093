"""Bounds and tests on counts and means. Each is deterministic, so recompute.py can derive it."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import signal, special, stats

UNBOUNDED = (-math.inf, math.inf)
SIGN_FLIP_LEVELS = 32
MAX_EXACT_SIGN_FLIPS = 256


@dataclass(frozen=True)
class Rate:
    """`hits` of `n`, with exact one-sided (Clopper-Pearson) bounds.

    `units` is the number of independent observations, where clusters make it less than `n`. The bounds
    then take the same share of `units`, rounded outward.
    """

    hits: int
    n: int
    units: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.hits <= self.n or self.n < 1:
            raise ValueError(f"A rate needs 0 <= hits <= n and n >= 1, not {self.hits} of {self.n}.")

    @classmethod
    def of(cls, hits: Iterable[bool], clusters: Iterable[Hashable]) -> "Rate":
        """Counts n^2 / sum(size^2) units: one for each cluster if they are equal in size, else fewer."""
        sizes = Counter(clusters).values()
        n = sum(sizes)
        units = n * n // sum(size * size for size in sizes)
        return cls(int(sum(hits)), n, units if units < n else None)

    @property
    def value(self) -> float:
        return self.hits / self.n

    def upper(self, confidence: float = 0.95) -> float:
        return 1 - Rate(self.n - self.hits, self.n, self.units).lower(confidence)

    def lower(self, confidence: float = 0.95) -> float:
        if not 0 < confidence < 1:
            raise ValueError(f"Confidence must lie between 0 and 1, such as 0.95, not {confidence}.")
        units = self.units or self.n
        hits = self.hits * units // self.n
        return float(special.betaincinv(hits, units - hits + 1, 1 - confidence)) if hits else 0.0

    def summary(self) -> dict[str, float]:
        return {"hits": self.hits, "n": self.n, "lower": self.lower(), "upper": self.upper()}

    def __str__(self) -> str:
        return f"{self.hits} of {self.n} ({self.lower():.3f} to {self.upper():.3f})"


def grouped(values: Iterable[float], clusters: Iterable[Hashable]) -> list[list[float]]:
    groups = defaultdict(list)
    for value, cluster in zip(values, clusters, strict=True):
        groups[cluster].append(value)
    return list(groups.values())


def finite(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if not array.size or not np.isfinite(array).all():
        raise ValueError("A statistic needs at least one value, and none may be NaN or infinite.")
    return array


def bootstrap(
    values: ArrayLike, *, clusters: Sequence[Hashable] | None = None, resamples: int = 1000, seed: int = 0
) -> tuple[float, float]:
    """The 95% percentile interval of the mean, resampling whole clusters. A constant column gives a point."""
    array = finite(values)
    groups = grouped(array, range(len(array)) if clusters is None else clusters)
    sums, sizes = np.array([(sum(group), len(group)) for group in groups]).T
    rng = np.random.default_rng(seed)
    draws = (rng.integers(len(groups), size=len(groups)) for _ in range(resamples))
    low, high = np.percentile([sums[draw].sum() / sizes[draw].sum() for draw in draws], [2.5, 97.5])
    return float(low), float(high)


def auc(positive: ArrayLike, negative: ArrayLike) -> float:
    """The chance that a positive scores above a negative, with ties counted as half."""
    above, below = finite(positive), finite(negative)
    return float(stats.mannwhitneyu(above, below, method="asymptotic").statistic / (len(above) * len(below)))


def sign_flip_p(differences: Iterable[int]) -> float:
    """The exact chance that the sum is at least as large once each difference gets a random sign."""
    values = [value for value in differences if value]
    density = np.ones(1)  # of the total size of the differences that come out positive
    for size, count in Counter(map(abs, values)).items():
        log_factorials = special.gammaln(np.arange(count + 1) + 1)
        step = np.zeros(size * count + 1)
        step[::size] = np.exp(log_factorials[-1] - log_factorials - log_factorials[::-1] - count * np.log(2))
        density = (np.convolve if len(density) * len(step) < 1e7 else signal.fftconvolve)(density, step)
    return float(np.clip(density[sum(value for value in values if value > 0) :].sum(), 0, 1))


def compute_quantized_sign_flip_p(differences: np.ndarray, resolution: float) -> float:
    """`sign_flip_p` of real differences, rounded to `SIGN_FLIP_LEVELS` magnitudes at least `resolution` apart.

    Rounding ignores the sign, so the test stays exact. With more than `MAX_EXACT_SIGN_FLIPS` nonzero
    differences, the normal limit replaces the exact distribution.
    """
    levels = np.rint(differences / (np.abs(differences).max() / SIGN_FLIP_LEVELS + resolution))
    if np.count_nonzero(levels) > MAX_EXACT_SIGN_FLIPS:
        return float(special.ndtr(-levels.sum() / np.linalg.norm(levels)))
    return sign_flip_p(levels.astype(int).tolist())


@dataclass(frozen=True)
class ClusteredSample:
    """The cluster means of a sample, and the cluster sizes.

    A nonnegative metric that grows as a power of the edit's size, as KL does, has that `exponent`.
    Its tail is read from the prompts' own `values`, since cluster means hide it.
    """

    means: np.ndarray
    sizes: np.ndarray
    exponent: int = 1
    values: np.ndarray | None = None

    @classmethod
    def from_values(
        cls, values: np.ndarray, cluster_indices: np.ndarray, exponent: int = 1
    ) -> "ClusteredSample":
        sizes = np.bincount(cluster_indices)
        means = np.bincount(cluster_indices, values)[sizes > 0] / sizes[sizes > 0]
        return cls(means, sizes[sizes > 0], exponent, None if exponent == 1 else values)

    @property
    def unit_count(self) -> int:
        """The number of independent observations, as in `Rate.of`."""
        return int(self.sizes.sum() ** 2 // (self.sizes**2).sum())

    def compute_upper_limit(self, maximum: float = math.inf, confidence: float = 0.975) -> float:
        """An upper confidence limit of the mean of values that cannot exceed `maximum`.

        Student's limit is too low for skewed values, since a sample that lacks the tail looks precise. This
        is Gaffke's bound: a quantile of the Dirichlet-weighted mean of the sample and one unseen observation
        at `maximum`, here from the beta distribution with the same two moments. On zeros and ones it is the
        Clopper-Pearson bound. An infinite `maximum` is extrapolated from the sample's range and asymmetry,
        on the scale of the edit's size, with constants that docs/results/calibration.md checks.
        """
        if (units := self.unit_count) < 2:
            return maximum
        weights, low = self.sizes / self.sizes.sum(), self.means.min()
        mean = weights @ self.means
        if math.isinf(maximum):
            roots = self.means if self.values is None else self.values.clip(0) ** (1 / self.exponent)
            middle = mean if self.values is None else roots.mean()
            asymmetry = self.exponent * max(0, roots.max() + roots.min() - 2 * middle)
            maximum = (roots.max() + 2 * asymmetry + 8 * np.ptp(roots) / (units - 1) ** 2) ** self.exponent
        if (width := maximum - low) <= 1e-12 * abs(maximum):
            return float(maximum)
        # The jackknife variance of the mean, rescaled to that of one observation on [0, 1].
        influence = weights / (1 - weights) * (self.means - mean) / width
        variance = influence @ influence * (1 - 1 / len(weights)) * (units - 1)
        position = (mean - low) / width
        center = (units * position + 1) / (units + 1)
        variance = (units * (variance + (position - center) ** 2) + (1 - center) ** 2) / (units + 1)
        concentration = max(units + 1, center * (1 - center) * (units + 2) / variance - 1)
        quantile = special.betaincinv(center * concentration, (1 - center) * concentration, confidence)
        return float(low + width * quantile)

    def compute_interval(self, support: tuple[float, float] = UNBOUNDED) -> tuple[float, float]:
        """The two-sided 95% interval of the mean of values within `support`."""
        mirrored = ClusteredSample(-self.means, self.sizes)
        return 0 - mirrored.compute_upper_limit(-support[0]), self.compute_upper_limit(support[1])
