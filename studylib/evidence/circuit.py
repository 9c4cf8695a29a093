"""Whether a circuit suffices for a metric, and is necessary for it."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from studylib.evidence.curve import Curve
from studylib.evidence.effect import Effect
from studylib.evidence.findings import Finding
from studylib.evidence.metrics import MetricEffect
from studylib.evidence.shares import compute_share, is_valid_total, judge_share

Criterion = Literal["sufficiency", "necessity"]


@dataclass(frozen=True)
class Knockouts:
    """One kind of ablation of every component, of all but the circuit, and of the circuit alone."""

    everything: Effect
    complement: Effect
    circuit: Effect


@dataclass(frozen=True, repr=False)
class CircuitCheck:
    """A share is of the shift that ablating every component causes. The first of `knockouts` is the main one.

    Under the main ablation, `random_shifts` is [random sets, prompts] for each criterion: the shifts with a
    set's complement ablated, and with the set ablated.
    """

    components: tuple[str, ...]
    metric: str
    min_share: float
    knockouts: dict[str, Knockouts]
    random_shifts: dict[str, list[list[float]]]

    @property
    def ablation(self) -> str:
        return next(iter(self.knockouts))

    def _get_shifts(self, criterion: Criterion, ablation: str) -> tuple[np.ndarray, MetricEffect]:
        """By prompt, the part of the total that the circuit accounts for; and the total."""
        knockouts = self.knockouts[ablation]
        total = knockouts.everything.metrics[self.metric]
        if criterion == "sufficiency":
            return total.shifts - knockouts.complement.metrics[self.metric].shifts, total
        return knockouts.circuit.metrics[self.metric].shifts, total

    def get_share(self, criterion: Criterion, ablation: str | None = None) -> float:
        shifts, total = self._get_shifts(criterion, ablation or self.ablation)
        return compute_share(float(shifts.mean()), total)

    @property
    def kept_share(self) -> float:
        """With the circuit alone: 0 at the value with everything ablated, and 1 at the clean value."""
        return self.get_share("sufficiency")

    @property
    def lost_share(self) -> float:
        """With the circuit ablated: 0 at the clean value, and 1 at the value with everything ablated."""
        return self.get_share("necessity")

    def get_random_shares(self, criterion: Criterion) -> np.ndarray:
        means = np.array([np.mean(row) for row in self.random_shifts[criterion]])
        shares = compute_share(means, self._get_shifts(criterion, self.ablation)[1])
        return 1 - shares if criterion == "sufficiency" else shares

    def _judge_share(self, criterion: Criterion, ablation: str) -> Finding:
        return judge_share(*self._get_shifts(criterion, ablation), self.min_share)

    def _judge(self, criterion: Criterion) -> Finding:
        finding, shares = self._judge_share(criterion, self.ablation), self.get_random_shares(criterion)
        count = int(np.sum(shares >= self.get_share(criterion) - 1e-4))  # a tie counts against the circuit
        p = (1 + count) / (1 + len(shares))
        is_unspecific = finding and p > self.knockouts[self.ablation].circuit.gate.alpha
        subject = "The circuit alone keeps" if criterion == "sufficiency" else "Its ablation removes"
        rank = f"{count} of {len(shares)} random sets reach that (p = {p:.3g})"
        reason = f"{subject} {finding.reason}; {rank if len(shares) else 'no random sets were drawn'}"
        return Finding("inconclusive" if is_unspecific else finding.outcome, reason)

    @property
    def sufficiency(self) -> Finding:
        """Supported if `kept_share` is clearly above `min_share`, and above the random sets' at p <= alpha."""
        return self._judge("sufficiency")

    @property
    def necessity(self) -> Finding:
        """The same for `lost_share`."""
        return self._judge("necessity")

    @property
    def disagreements(self) -> list[str]:
        """The criteria whose share is clearly above `min_share` under one ablation and clearly below under another."""
        return [
            criterion
            for criterion in get_args(Criterion)
            if {"supported", "contradicted"}
            <= {self._judge_share(criterion, a).outcome for a in self.knockouts}
        ]

    def _tabulate_shares(self, criterion: Criterion) -> dict[str, float | None]:
        valid = {a: is_valid_total(self._get_shifts(criterion, a)[1]) for a in self.knockouts}
        return {a: self.get_share(criterion, a) if is_valid else None for a, is_valid in valid.items()}

    def summary(self) -> dict[str, Any]:
        numbers: dict[str, Any] = {"disagreements": self.disagreements}
        for criterion in get_args(Criterion):
            numbers[criterion] = self._judge(criterion).outcome
            numbers[f"{criterion}_shares"] = self._tabulate_shares(criterion)
            numbers[f"{criterion}_random_shares"] = self.get_random_shares(criterion).tolist()
        return numbers

    def curves(self) -> list[Curve]:
        lines = {
            criterion: list(self._tabulate_shares(criterion).values()) for criterion in get_args(Criterion)
        }
        return [
            Curve("The circuit's share", "ablation", f"share of {self.metric}", list(self.knockouts), lines)
        ]

    def __repr__(self) -> str:
        lines = [
            f"A circuit of {len(self.components)} components, on {self.metric} under {self.ablation} ablation"
        ]
        for criterion in get_args(Criterion):
            agreement = ", and the ablations disagree" * (criterion in self.disagreements)
            lines.append(f"{criterion} {self._judge(criterion)}{agreement}")
            lines += [f"  {a}: {self._judge_share(criterion, a).reason}" for a in self.knockouts]
        return "\n".join(lines)
