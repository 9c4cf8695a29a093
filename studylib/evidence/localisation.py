"""The audit, the sweep and the lenses of one model side by side, and the toggle of one feature."""

from dataclasses import dataclass
from typing import Any

from studylib.evidence.clusters import Audit
from studylib.evidence.curve import Curve
from studylib.evidence.effect import Effect
from studylib.evidence.lens import LensReading
from studylib.evidence.separation import Separation
from studylib.evidence.sweep import Sweep, exceeds_controls, get_control_share, get_reversal_rate

AGREEMENT_TOLERANCE = 0.05  # the largest distance between two agreeing layers, as a share of the depth


@dataclass(frozen=True, repr=False)
class Localisation:
    audit: Audit
    sweep: Sweep
    lens: LensReading
    logit_lens: LensReading

    @property
    def agree(self) -> bool | None:
        """Whether the sweep's and the lens's layers are within 5% of the depth. None if either names none."""
        sweep_layer, lens_layer = self.sweep.commit_layer, self.lens.commit_layer
        if sweep_layer is None or lens_layer is None:
            return None
        return abs(sweep_layer - lens_layer) <= len(self.sweep.to_first) * AGREEMENT_TOLERANCE

    def summary(self) -> dict[str, Any]:
        return {"agree": self.agree}

    def curves(self) -> list[Curve]:
        if not self.lens.ratios:
            return []
        return [
            Curve(
                "Lenses",
                "layer",
                "spread of flipped over stable clusters",
                list(range(len(self.lens.ratios))),
                {reading.lens: reading.ratios for reading in (self.lens, self.logit_lens)},
                mark=self.lens.commit_layer,
            )
        ]

    def __repr__(self) -> str:
        agreement = {True: "agree", False: "disagree", None: "cannot be compared, as one names no layer"}
        lines = [f"audit: {self.audit}", f"sweep: {self.sweep}", self.lens, self.logit_lens]
        return "\n".join([*map(str, lines), f"The sweep and the Jacobian lens {agreement[self.agree]}."])


@dataclass(frozen=True, repr=False)
class Toggle:
    """`ranking` comes from some flipped pairs, and `effect` from the others, in both directions."""

    feature: int
    layer: int
    ranking: tuple[Separation, ...]
    effect: Effect

    @property
    def reverses(self) -> bool:
        """Whether the feature alone reverses more answers than the matched features do."""
        return exceeds_controls(self.effect)

    def summary(self) -> dict[str, Any]:
        rate = get_reversal_rate(*self.effect.records).summary()
        controls = get_control_share(*self.effect.records)
        return {"reverses": self.reverses, "reversed": rate, "controls": controls}

    def __repr__(self) -> str:
        share = get_control_share(*self.effect.records)
        matched = "" if share is None else f", and a matched feature {share:.1%}"
        return (
            f"feature {self.feature} at layer {self.layer} reverses {get_reversal_rate(*self.effect.records)} held-out "
            f"answers{matched}; verdict {self.effect.verdict}"
        )
