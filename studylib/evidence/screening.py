"""First-order estimates of what each feature does, and exact measurements of the best."""

from dataclasses import dataclass

from studylib.evidence.effect import Effect


@dataclass(frozen=True)
class Estimate:
    """The first-order guess at the mean change of the margin if `feature` is ablated.

    No edit was run, so it passed no gate and carries no verdict.
    """

    feature: int
    estimated_shift: float


@dataclass(frozen=True, repr=False)
class Screening:
    """`estimates` has every feature that fires, largest first; `effects` has the best, as measured."""

    estimates: tuple[Estimate, ...]
    effects: dict[int, Effect]

    @property
    def shifts(self) -> dict[int, float]:
        """For each measured feature, the mean change of the margin over all prompts, silent ones too."""
        return {feature: effect.metrics["margin"].shift for feature, effect in self.effects.items()}

    def __repr__(self) -> str:
        rows = [
            f"{e.feature:>7}  {e.estimated_shift:>+15.3g}  {shift:>+14.3g}  {effect.verdict}, "
            f"{effect.metrics['margin'].verdict}"
            for e, shift, effect in zip(
                self.estimates, self.shifts.values(), self.effects.values(), strict=False
            )
        ]
        rest = f"{len(self.estimates) - len(rows)} more features fire. They have an estimate and no verdict."
        return "\n".join(
            ["feature  estimated shift  measured shift  verdicts on answers, margin", *rows, rest]
        )
