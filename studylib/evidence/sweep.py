"""Patches of the answer position, one layer at a time, and the layer at which they reverse flips."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from studylib.evidence.curve import Curve
from studylib.evidence.effect import Effect
from studylib.evidence.gate import InvalidIntervention
from studylib.evidence.records import Record
from studylib.evidence.stats import Rate

MIN_CLUSTERS = 10
COMMIT_REVERSAL_RATE, COMMIT_NET_RECOVERY = 0.5, 0.3
type Shares = list[float | None]  # by layer; None where the denominator is empty


def get_reversal_rate(*records: Record) -> Rate:
    """Patches that passed the gate and gave the donor's answer, which is the record's `answer`."""
    return Rate.of((r.passed and r.edited_choice == r.answer for r in records), (r.cluster for r in records))


def get_control_share(*records: Record) -> float | None:
    """The mean reversal rate of the controls, or None if none ran."""
    hits = [r.passed and choice == r.answer for r in records for choice in r.control_choices]
    return fmean(hits) if hits else None


def exceeds_controls(effect: Effect) -> bool:
    with suppress(InvalidIntervention):
        return effect.against_controls("conversion").p <= effect.gate.alpha
    return False


class LayerPatches(ABC):
    """The statistics of `Sweep` and `Recovery`, which differ in their denominator and their commit rule."""

    @property
    @abstractmethod
    def records_by_layer(self) -> list[list[Record]]:
        """The denominator of each layer's rates."""

    @abstractmethod
    def meets_commit_rule(self, layer: int) -> bool: ...

    def reversed(self, layer: int) -> Rate:
        return get_reversal_rate(*self.records_by_layer[layer])

    @property
    def restored(self) -> Shares:
        return [get_reversal_rate(*records).value if records else None for records in self.records_by_layer]

    @property
    def random(self) -> Shares:
        """The mean share that a norm-matched random step restores."""
        return [get_control_share(*records) for records in self.records_by_layer]

    @cached_property
    def net(self) -> Shares:
        shares = zip(self.restored, self.random, strict=True)
        return [None if a is None or b is None else a - b for a, b in shares]

    @cached_property
    def commit_layer(self) -> int | None:
        return next(filter(self.meets_commit_rule, range(len(self.records_by_layer))), None)

    def curves(self) -> list[Curve]:
        rates = [get_reversal_rate(*r) if any(x.passed for x in r) else None for r in self.records_by_layer]
        lines = {"patch": [rate.value if rate else None for rate in rates], "controls": self.random}
        curve = Curve(
            "Flips reversed by a patch of the answer position",
            "layer (a gap: no patch passed the gate)",
            "share reversed, with one-sided 95% bounds",
            list(range(len(rates))),
            {name: line for name, line in lines.items() if set(line) != {None}},
            {"patch": [(rate.lower(), rate.upper()) if rate else None for rate in rates]},
            mark=self.commit_layer,
        )
        return [curve] if any(rates) else []


@dataclass(frozen=True, repr=False)
class Recovery(LayerPatches):
    """One direction, from donor to target. Rates are over the flipped targets that passed the gate."""

    effects: tuple[Effect, ...]

    @cached_property
    def records_by_layer(self) -> list[list[Record]]:
        return [
            [] if e.unanswered else [r for r in e.records if r.passed and r.clean_choice != r.answer]
            for e in self.effects
        ]

    def meets_commit_rule(self, layer: int) -> bool:
        net = self.net[layer] or 0
        return net >= COMMIT_NET_RECOVERY - 1e-9 and len(self.records_by_layer[layer]) >= MIN_CLUSTERS

    @property
    def disturbed(self) -> Shares:
        """The share of the targets that agreed with their donors, and no longer do."""
        shares: Shares = [None] * len(self.effects)
        for layer, effect in enumerate(self.effects):
            with suppress(InvalidIntervention):
                shares[layer] = effect.damage.value
        return shares

    def summary(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("restored", "random", "net", "disturbed", "commit_layer")}

    def __repr__(self) -> str:
        net = ", ".join("none" if share is None else f"{share:.2f}" for share in self.net)
        return f"Recovery(net by layer {net}; commit layer {self.commit_layer})"


@dataclass(frozen=True, repr=False)
class Sweep(LayerPatches):
    """Both directions. In `to_first`, each pair's second prompt gets the first's state.

    Rates are over all pairs but the `unflipped` ones, which the model did not answer as stated.
    """

    to_first: tuple[Effect, ...]
    to_second: tuple[Effect, ...]
    unflipped: int = 0

    @cached_property
    def records_by_layer(self) -> list[list[Record]]:
        return [[*a.records, *b.records] for a, b in zip(self.to_first, self.to_second, strict=True)]

    @property
    def cluster_count(self) -> int:
        return len({r.cluster for effect in self.to_first[:1] for r in effect.records})

    @property
    def controlled(self) -> bool:
        """Whether there are enough controls to reach the gate's `alpha`."""
        return any(len(e.records[0].control_choices) >= e.gate.fewest_controls for e in self.to_first[:1])

    def meets_commit_rule(self, layer: int) -> bool:
        """The last layer is excluded: its output at the answer position determines the answer."""
        return (
            self.cluster_count >= MIN_CLUSTERS
            and layer < len(self.to_first) - 1
            and all(
                get_reversal_rate(*effect.records).value >= COMMIT_REVERSAL_RATE
                and not effect.unanswered
                and (not self.controlled or exceeds_controls(effect))
                for effect in (self.to_first[layer], self.to_second[layer])
            )
        )

    @property
    def reason(self) -> str:
        if (count := self.cluster_count) < MIN_CLUSTERS:
            return f"too few flipped pairs to name a layer: {count} of the {MIN_CLUSTERS} needed"
        if unanswered := self.to_first[0].unanswered or self.to_second[0].unanswered:
            return f"no layer. {unanswered}"
        controls = ", beyond its controls" if self.controlled else ", with too few controls for a test"
        if (layer := self.commit_layer) is None:
            return f"no layer before the last reverses half of {count} pairs each way{controls}"
        return f"layer {layer} of {len(self.to_first)}: a swap reverses {self.reversed(layer)}{controls}"

    def summary(self) -> dict[str, Any]:
        return {
            "clusters": self.cluster_count,
            "commit_layer": self.commit_layer,
            "controlled": self.controlled,
            "reversed": [get_reversal_rate(*records).summary() for records in self.records_by_layer],
            "controls": self.random,
        }

    def __repr__(self) -> str:
        return self.reason + f"; excluded {self.unflipped} pairs that did not flip" * bool(self.unflipped)
