"""Whether an edit reached one prompt's logits, and with what force."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Literal

Status = Literal["silent", "lost", "noise", "weak", "strong"]
BUILT_IN_BOUNDS = {
    "margin": "null_margin_share",
    "loss": "null_loss_shift",
    "kl": "null_kl",
    "top1": "null_top1_shift",
}


class InvalidIntervention(RuntimeError):
    """The edit gives no ground for the number that was asked for."""


def check_shares(**shares: float) -> None:
    for name, value in shares.items():
        if not 0 < value < 1:
            raise ValueError(f"{name} must lie between 0 and 1 (5% is 0.05), not {value}.")


@dataclass(frozen=True)
class Gate:
    """The constants of the statuses and verdicts. docs/reference.md defines each."""

    threshold: float = 1e-3
    noise_factor: float = 4.0
    rounding_steps: float = 4.0
    alpha: float = 0.05
    change_rate: float = 0.05
    null_strong_share: float = 0.8
    null_flip_rate: float = 0.1
    null_margin_share: float = 0.02
    least_mass: float = 1e-4
    null_loss_shift: float = 0.05
    null_kl: float = 0.01
    null_top1_shift: float = 0.1
    metric_bounds: Mapping[str, float] = field(default_factory=dict, hash=False)  # for user metrics, by name

    def __post_init__(self) -> None:
        if not isinstance(self.metric_bounds, Mapping):
            raise TypeError(f"metric_bounds must map metric names to bounds, not {self.metric_bounds!r}.")
        for name in self.metric_bounds.keys() & BUILT_IN_BOUNDS:
            raise ValueError(f"metric_bounds is for user metrics. For {name!r}, set {BUILT_IN_BOUNDS[name]}.")
        settings = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "metric_bounds"}
        bounds = {f"metric_bounds[{name!r}]": bound for name, bound in self.metric_bounds.items()}
        for name, value in (settings | bounds).items():
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}.")
        check_shares(alpha=self.alpha, null_flip_rate=self.null_flip_rate)
        shares = ("change_rate", "null_strong_share", "null_margin_share", "null_top1_shift", "least_mass")
        for name in shares:
            if settings[name] > 1:
                raise ValueError(f"{name} must lie between 0 and 1 (5% is 0.05), not {settings[name]}.")
        object.__setattr__(self, "metric_bounds", {k: float(v) for k, v in self.metric_bounds.items()})

    @property
    def fewest_controls(self) -> int:
        """With fewer, p cannot reach `alpha`."""
        return math.ceil(1 / self.alpha) - 1

    def floor(self, noise: float, rounding_step: float) -> float:
        """The reach that an edit must exceed to pass."""
        return max(self.threshold, self.noise_factor * noise, self.rounding_steps * rounding_step)


def status(*, intended: bool, arrived: bool, reach: float, floor: float, margin: float) -> Status:
    if not intended:
        return "silent"
    if not arrived:
        return "lost"
    if reach <= floor:
        return "noise"
    return "weak" if reach < abs(margin) else "strong"
