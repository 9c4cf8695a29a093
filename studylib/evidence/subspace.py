"""How much of a patch along a direction acts through the null space of the output matrix."""

from dataclasses import dataclass
from typing import Any

from studylib.evidence.curve import Curve
from studylib.evidence.effect import Effect
from studylib.evidence.findings import Finding
from studylib.evidence.shares import compute_share, is_valid_total, judge_share

ILLUSION_SHARE = 0.5


@dataclass(frozen=True, repr=False)
class SubspaceCheck:
    """Patches along the direction, along its part in the row space, and of the whole hidden layer.

    `null_space_norm` is the norm of the unit direction's part in the null space.
    """

    metric: str
    null_space_norm: float
    direction: Effect
    row_space: Effect
    whole_layer: Effect

    @property
    def null_space_share(self) -> float:
        """The share of the direction's shift that is lost once its part in the null space is removed."""
        return 1 - compute_share(
            self.row_space.metrics[self.metric].shift, self.direction.metrics[self.metric]
        )

    @property
    def illusion(self) -> Finding:
        """Supported if the direction's patch is an `effect`, and `null_space_share` is clearly above a half."""
        total = self.direction.metrics[self.metric]
        finding = judge_share(
            total.shifts - self.row_space.metrics[self.metric].shifts, total, ILLUSION_SHARE
        )
        reason = f"The share that acts through the null space: {finding.reason}"
        if finding and total.verdict != "effect":
            return Finding("inconclusive", f"{reason}, but the direction's verdict is {total.verdict}")
        return Finding(finding.outcome, reason)

    def summary(self) -> dict[str, Any]:
        share = self.null_space_share if is_valid_total(self.direction.metrics[self.metric]) else None
        return {"illusion": self.illusion.outcome, "null_space_share": share}

    def _get_patches(self) -> dict[str, Any]:
        names = ("direction", "row_space", "whole_layer")
        return {name.replace("_", " "): getattr(self, name).metrics[self.metric] for name in names}

    def curves(self) -> list[Curve]:
        names, metrics = zip(*self._get_patches().items(), strict=True)
        lines, bounds = {"shift": [m.shift for m in metrics]}, {"shift": [m.interval for m in metrics]}
        return [Curve("Subspace patches, with 95% intervals", "patch", self.metric, names, lines, bounds)]

    def __repr__(self) -> str:
        lines = [f"{name:<12} {metric}" for name, metric in self._get_patches().items()]
        return "\n".join([f"illusion     {self.illusion}", *lines])
