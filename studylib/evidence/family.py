"""The effects of edits that were compared together."""

from collections.abc import Iterable
from dataclasses import replace

from studylib.evidence.effect import Effect
from studylib.evidence.planning import controls_needed


class Family(list[Effect]):
    """A list that prints each verdict with its adjusted p-value. The verdicts themselves are unadjusted."""

    def __repr__(self) -> str:
        if not self:
            return "[]"
        size, alpha = self[0].family_size, self[0].gate.alpha
        lines = [f"A family of {size} edits. Verdicts are unadjusted, each with its Bonferroni-adjusted p."]
        for effect in self:
            verdicts = {"flips": effect.verdict} | {name: m.verdict for name, m in effect.metrics.items()}
            cells = (f"{name} {verdicts[name]} ({p:.3g})" for name, p in effect.adjusted_p_values.items())
            lines.append(f"{effect.edit}: {', '.join(cells)}")
        needed = controls_needed(size, alpha=alpha)
        if len(self[0].records[0].control_choices) < needed:
            lines.append(
                f"By chance, up to {alpha * size:.3g} are expected to be `effect` in each column. "
                f"An adjusted p of {alpha:g} needs {needed} controls."
            )
        return "\n".join(lines)


def build_family(effects: Iterable[Effect]) -> list[Effect]:
    """The effects, each with their number as `family_size`. No statistic is computed until it is read."""
    members = list(effects)
    return Family(replace(effect, family_size=len(members)) for effect in members)
