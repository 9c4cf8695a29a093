"""Edits of rising dose: which one was chosen, and whether it converts answers on other prompts."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from studylib.evidence.answers import Comparison
from studylib.evidence.curve import Curve
from studylib.evidence.effect import Effect
from studylib.evidence.gate import InvalidIntervention
from studylib.evidence.records import Record
from studylib.evidence.stats import Rate


def compute_accuracy_change(records: tuple[Record, ...]) -> float:
    return sum((r.edited_choice == r.answer) - (r.clean_choice == r.answer) for r in records) / len(records)


@dataclass(frozen=True)
class Trial:
    """One edit on the prompts that it should convert, and on those that it should leave alone."""

    target: Effect
    collateral: Effect

    @property
    def gain(self) -> float:
        """Accuracy gained on the targets, less any lost on the others. Scrambling both gains nothing."""
        target, collateral = (compute_accuracy_change(e.records) for e in (self.target, self.collateral))
        return target + min(0, collateral)


@dataclass(frozen=True)
class Rung:
    """One dose, on the split that chooses (with no controls) and on the split that scores.

    `side_effects` is the same edit on unrelated plain text.
    """

    name: str
    choosing: Trial
    held_out: Trial
    side_effects: Effect | None = None

    @property
    def comparison(self) -> Comparison | None:
        """Held-out conversions against the controls; None if no wrong answer passed the gate."""
        with suppress(InvalidIntervention):
            return self.held_out.target.against_controls("conversion")
        return None

    def rates(self) -> dict[str, Rate]:
        """The held-out rates that exist. Damage is ungated: a prompt that the edit misses is spared."""
        rates = {}
        if test := self.comparison:
            rates["conversion"] = self.held_out.target.conversion
            if test.control_hits:
                rates["best control"] = Rate(max(test.control_hits), test.n, rates["conversion"].units)
        with suppress(InvalidIntervention):
            rates["collateral damage"] = self.held_out.collateral.ungated.damage
        return rates

    def __str__(self) -> str:
        counts = [f"{name} {rate.hits} of {rate.n}" for name, rate in self.rates().items()]
        test = f"p = {self.comparison.p:.3f}" if self.comparison else "no wrong answer passed the gate"
        line = f"{self.name}: {', '.join([*counts, test])}"
        if (answer := self.held_out.target.answer_bias) is not None:
            line += f" (answer bias toward {answer!r})"
        if self.side_effects:
            loss, kl = (self.side_effects.metrics[name].shift for name in ("loss", "kl"))
            line += f"; on plain text, loss {loss:+.3g} and KL {kl:.3g}"
        return line


@dataclass(frozen=True, repr=False)
class Ladder:
    """Only the chosen rung is a test. The held-out figures of the others describe the curve."""

    rungs: tuple[Rung, ...]

    @property
    def chosen(self) -> Rung:
        """The lowest rung with the largest gain on the choosing split."""
        return max(self.rungs, key=lambda rung: rung.choosing.gain)

    @property
    def converts(self) -> bool:
        """Whether the chosen rung converts more held-out answers than its controls, and more than it spoils.

        A push toward one answer converts too, but damages as many right answers.
        """
        test, trial = self.chosen.comparison, self.chosen.held_out
        if test is None or test.p > trial.target.gate.alpha or trial.gain <= 0:
            return False
        damage = self.chosen.rates().get("collateral damage")
        return damage is None or trial.target.ungated.conversion.lower() > damage.value

    def summary(self) -> dict[str, Any]:
        gains = [rung.choosing.gain for rung in self.rungs]
        return {"gains": gains, "chosen": self.chosen.name, "converts": self.converts}

    def curves(self) -> list[Curve]:
        table = [rung.rates() for rung in self.rungs]
        columns = {name: [row.get(name) for row in table] for rates in table for name in rates}
        names, x_label = [rung.name for rung in self.rungs], "rung (dotted: chosen on other prompts)"
        curves = [
            Curve(
                "Dose ladder on held-out prompts",
                x_label,
                "rate, with one-sided 95% bounds",
                names,
                lines={name: [r.value if r else None for r in rates] for name, rates in columns.items()},
                bounds={
                    name: [(r.lower(), r.upper()) if r else None for r in rates]
                    for name, rates in columns.items()
                },
                mark=self.chosen.name,
            )
        ]
        if effects := [rung.side_effects for rung in self.rungs if rung.side_effects]:
            metrics = {name: [effect.metrics[name] for effect in effects] for name in ("loss", "kl")}
            curves.append(
                Curve(
                    "Side effects on plain text",
                    x_label,
                    "shift in nats, with its 95% interval",
                    names,
                    lines={name: [m.shift for m in column] for name, column in metrics.items()},
                    bounds={name: [m.interval for m in column] for name, column in metrics.items()},
                    mark=self.chosen.name,
                )
            )
        return curves

    def __repr__(self) -> str:
        finding = "converts" if self.converts else "is not shown to convert"
        lines = [f"{'*' if rung is self.chosen else ' '} {rung}" for rung in self.rungs]
        return "\n".join(
            [*lines, f"The chosen rung (*) {finding} held-out answers beyond its controls and its damage."]
        )
