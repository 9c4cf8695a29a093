"""Where a feature fires, and how well that tells two conditions apart. Neither shows that it is a cause."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from studylib.evidence.stats import auc


@dataclass(frozen=True, repr=False)
class Separation:
    """A feature's final-token activation on each prompt of two conditions."""

    feature: int
    positive: tuple[float, ...]
    negative: tuple[float, ...]

    @property
    def difference(self) -> float:
        return fmean(self.positive) - fmean(self.negative)

    @property
    def auc(self) -> float:
        return auc(self.positive, self.negative)

    @property
    def forced(self) -> bool:
        """Zero on every negative and above zero on every positive: the AUC is 1 whatever the values."""
        return not any(self.negative) and min(self.positive) > 0

    def summary(self) -> dict[str, Any]:
        return {"difference": self.difference, "auc": self.auc, "forced": self.forced}

    def __repr__(self) -> str:
        return f"feature {self.feature}; difference {self.difference:.4g}; AUC {self.auc:.3f}"


@dataclass(frozen=True, repr=False)
class Firing:
    """A feature's activation at each prompt's final token, and its peak over the tokens before."""

    feature: int
    last: tuple[float, ...]
    earlier: tuple[float, ...]

    @property
    def only_earlier(self) -> int:
        """The prompts on which an edit of the final token would miss the feature."""
        return sum(last == 0 and peak > 0 for last, peak in zip(self.last, self.earlier, strict=True))

    def summary(self) -> dict[str, Any]:
        return {"only_earlier": self.only_earlier, "mean_peak": fmean(self.earlier)}

    def __repr__(self) -> str:
        count = f"{self.only_earlier} of {len(self.last)}"
        return f"fires only before the final token on {count}; mean peak {fmean(self.earlier):.3g}"
