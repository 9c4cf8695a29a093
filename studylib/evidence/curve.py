"""How a result says what to plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Curve:
    """Lines over one axis, such as layers or doses. A result lists its own in a method `curves()`.

    `x` holds numbers or labels. Each line has a value, or None, for each x; `bounds` gives some lines a
    (lower, upper) pair for each x; `mark` is an x to point out, such as the chosen rung.
    """

    title: str
    x_label: str
    y_label: str
    x: Sequence[float] | Sequence[str]
    lines: Mapping[str, Sequence[float | None]]
    bounds: Mapping[str, Sequence[tuple[float, float] | None]] = field(default_factory=dict)
    mark: float | str | None = None

    def __post_init__(self) -> None:
        for name, values in [*self.lines.items(), *self.bounds.items()]:
            if len(values) != len(self.x):
                raise ValueError(f"{self.title}: {name!r} has {len(values)} values for {len(self.x)} points.")
