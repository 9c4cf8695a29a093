"""The shift of one metric under a patch of each head, MLP, or layer and position."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from studylib.evidence.effect import Effect
from studylib.evidence.gate import InvalidIntervention
from studylib.evidence.shares import compute_share, is_valid_total

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Cell = tuple[int, int]


@dataclass(frozen=True, repr=False)
class Grid:
    """Cells are indexed (layer, column). A column is a head, a position, or 0 for the MLP.

    `prompt_shifts` is [layers, columns, prompts], and `passing_counts` has each cell's prompts that passed
    the gate. `total` patches every block's output. `tests[i]` is the held-out effect of `tested_cells[i]`.
    """

    over: str
    metric: str
    positions: str | tuple[int, ...] | None  # of the columns, or of every cell; None if they are by prompt
    labels: tuple[str, ...]
    prompt_shifts: list[list[list[float]]]
    passing_counts: list[list[int]]
    total: Effect
    selection_keys: tuple[str, ...]  # of the prompts, donors and clusters, which are not held out
    tested_cells: tuple[Cell, ...] = ()
    tests: tuple[Effect, ...] = ()
    has_donor_total: bool = True  # whether `total` takes the metric to the donors' value

    @property
    def shifts(self) -> np.ndarray:
        """The mean of edited minus clean, [layers, columns]."""
        return np.mean(self.prompt_shifts, axis=-1)

    @property
    def has_shares(self) -> bool:
        return self.has_donor_total and is_valid_total(self.total.metrics[self.metric])

    @property
    def shares(self) -> np.ndarray:
        """The share of the metric recovered: 0 at the prompts' own value, and 1 at the donors'."""
        if not self.has_donor_total:
            raise InvalidIntervention(
                f"No patch takes {self.metric} to the donors' value, so there are no shares. Read .shifts, "
                "or use choices of one token (for plain text, donors of the prompts' lengths)."
            )
        return compute_share(self.shifts, self.total.metrics[self.metric])

    def find_largest(self, count: int) -> list[Cell]:
        """Up to `count` cells that passed the gate, by descending absolute shift."""
        shifts, cells = self.shifts, np.argwhere(self.passing_counts).tolist()
        return sorted([(row, column) for row, column in cells], key=lambda cell: -abs(shifts[cell]))[:count]

    @property
    def confirmed_cells(self) -> list[Cell]:
        """The tested cells with the same sign on held-out prompts, at a Bonferroni-adjusted p <= alpha."""
        metrics, shifts = [test.metrics[self.metric] for test in self.tests], self.shifts
        return [
            cell
            for cell, m in zip(self.tested_cells, metrics, strict=True)
            if m.verdict == "effect" and m.adjusted_p_value <= m.gate.alpha and m.shift * shifts[cell] > 0
        ]

    def format_cell(self, cell: Cell) -> str:
        layer, column = cell
        names = {"heads": f"Head({layer}, {column})", "mlps": f"MLP({layer})"}
        return names.get(self.over, f"layer {layer}, position {self.labels[column]}")

    def plot(self) -> "Figure":
        from studylib.report.figures import plot_grid

        return plot_grid(self)

    def _repr_png_(self) -> bytes:
        self.plot().savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    def summary(self) -> dict[str, Any]:
        shares = self.shares.tolist() if self.has_shares else None
        return {"shifts": self.shifts.tolist(), "shares": shares, "confirmed_cells": self.confirmed_cells}

    def __repr__(self) -> str:
        total, shifts = self.total.metrics[self.metric], self.shifts
        tests, confirmed = dict(zip(self.tested_cells, self.tests, strict=True)), self.confirmed_cells
        lines = [
            f"Grid over {self.over} on {len(total.records)} prompts. "
            f"With every block's output patched: {self.metric} {total.describe_shift()}."
        ]
        for cell in self.find_largest(max(5, len(tests))):
            share = f", {shifts[cell] / total.shift:z.0%} recovered" if self.has_shares else ""
            outcome = "not tested"
            if cell in tests:
                test = tests[cell].metrics[self.metric]
                outcome = f"held out {test.shift:+.3g}, adjusted p = {test.adjusted_p_value:.3g}: "
                outcome += "confirmed" if cell in confirmed else "not confirmed"
            lines.append(f"{self.format_cell(cell)}: {shifts[cell]:+.3g}{share}; {outcome}")
        return "\n".join(lines)
