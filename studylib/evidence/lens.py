"""At which layer a lens first shows flipped clusters diverging. A lens reads; it does not intervene."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from studylib.evidence.curve import Curve
from studylib.evidence.sweep import MIN_CLUSTERS

COMMIT_RATIO = 2.0
# A ratio of two negligible spreads says nothing: in logits, and as a share of the last layer's.
MIN_SPREAD, MIN_SHARE = 1e-3, 0.01


@dataclass(frozen=True)
class Spread:
    """For each layer, the SD (ddof 0) of the lens margin over one cluster's wordings."""

    cluster: str
    flipped: bool
    by_layer: tuple[float, ...]


@dataclass(frozen=True, repr=False)
class LensReading:
    lens: str
    spreads: tuple[Spread, ...]

    def count_clusters(self, *, flipped: bool) -> int:
        return sum(spread.flipped == flipped for spread in self.spreads)

    def get_mean_spreads(self, *, flipped: bool) -> list[float]:
        """By layer, the mean spread of the flipped or of the stable clusters. Empty if there are none."""
        return list(map(fmean, zip(*(s.by_layer for s in self.spreads if s.flipped == flipped), strict=True)))

    @property
    def ratios(self) -> list[float | None]:
        """Flipped over stable, by layer, where the flipped clusters' spread is not negligible."""
        flipped, stable = self.get_mean_spreads(flipped=True), self.get_mean_spreads(flipped=False)
        floor = max([MIN_SPREAD, *(MIN_SHARE * last for last in flipped[-1:])])
        return [
            a / max(b, floor / COMMIT_RATIO) if a > floor else None
            for a, b in zip(flipped, stable, strict=False)
        ]

    @property
    def has_min_clusters(self) -> bool:
        return min(self.count_clusters(flipped=True), self.count_clusters(flipped=False)) >= MIN_CLUSTERS

    @property
    def commit_layer(self) -> int | None:
        """The first layer where flipped clusters spread over twice as much as stable ones."""
        layers = [layer for layer, ratio in enumerate(self.ratios) if ratio and ratio > COMMIT_RATIO]
        return layers[0] if layers and self.has_min_clusters else None

    @property
    def reason(self) -> str:
        if not self.has_min_clusters:
            return (
                f"too few clusters to name a layer: {self.count_clusters(flipped=True)} flipped and "
                f"{self.count_clusters(flipped=False)} stable, of the {MIN_CLUSTERS} needed of each"
            )
        if (layer := self.commit_layer) is None:
            max_ratio = max(ratio or 0 for ratio in self.ratios)
            return f"no layer: flipped clusters spread at most {max_ratio:.2f} times as much as stable ones"
        flipped, stable = (self.get_mean_spreads(flipped=side)[layer] for side in (True, False))
        return (
            f"layer {layer} of {len(self.ratios)}: flipped clusters spread by {flipped:.3g}, "
            f"and stable ones by {stable:.3g}"
        )

    def summary(self) -> dict[str, Any]:
        means = {
            "flipped": self.get_mean_spreads(flipped=True),
            "stable": self.get_mean_spreads(flipped=False),
        }
        return means | {"commit_layer": self.commit_layer}

    def curves(self) -> list[Curve]:
        means = {
            "flipped clusters": self.get_mean_spreads(flipped=True),
            "stable clusters": self.get_mean_spreads(flipped=False),
        }
        layers = list(range(len(self.spreads[0].by_layer)))
        lines = {name: line for name, line in means.items() if line}
        return [
            Curve(self.lens, "layer", "SD of the margin in a cluster", layers, lines, mark=self.commit_layer)
        ]

    def __repr__(self) -> str:
        return f"{self.lens}: {self.reason}"
