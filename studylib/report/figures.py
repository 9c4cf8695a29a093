"""Plots from records alone. Each draws on the axes given, or on a new figure, and returns the figure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from studylib.evidence.curve import Curve
from studylib.evidence.effect import Effect
from studylib.evidence.grid import Grid
from studylib.evidence.stats import Rate

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a8f98"
styled = rc_context(
    {
        "text.parse_math": False,  # a label with dollar signs stays text
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "font.size": 9,
        "legend.frameon": False,
    }
)


def new_axes(height: float = 3.2) -> Axes:
    return Figure(figsize=(5.2, height), dpi=150, layout="constrained").add_subplot()


def finish(axes: Axes, title: str, x_label: str, y_label: str = "") -> Any:
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8)
    return axes.figure


@styled
def plot_rates(
    rates: Mapping[str, Rate],
    controls: Mapping[str, Sequence[float]] | None = None,
    *,
    title: str = "",
    axes: Axes | None = None,
) -> Figure:
    """Each rate with its one-sided 95% bounds, over the rates of its `controls`."""
    axes = axes or new_axes(max(3.2, 0.4 * len(rates)))
    for row, (name, rate) in enumerate(rates.items()):
        axes.hlines(row, rate.lower(), rate.upper(), color=BLUE, linewidth=2)
        axes.plot(rate.value, row, "o", color=BLUE)
        if others := list((controls or {}).get(name, ())):
            label = None if axes.get_legend_handles_labels()[0] else "controls"
            rows = row + np.linspace(0.12, 0.3, len(others))
            axes.plot(others, rows, ".", color=GREY, alpha=0.7, label=label)
    axes.set_yticks(range(len(rates)), [f"{name}\n{rate.hits} of {rate.n}" for name, rate in rates.items()])
    axes.set(xlim=(-0.03, 1.03), ylim=(len(rates) - 0.4, -0.6))
    return finish(axes, title, "rate, with one-sided 95% bounds")


def plot_changes(effect: Effect, *, axes: Axes | None = None) -> Figure:
    """The gated rates of an effect against its controls. Raises where it has none, as for a no-op."""
    rates: dict[Any, Rate] = {"flips": effect.flips} | effect.rates
    controls = {
        change: [hits / rate.n for hits in effect.against_controls(change).control_hits]
        for change, rate in rates.items()
    }
    return plot_rates(rates, controls, title="Changed answers against controls", axes=axes)


@styled
def plot_metrics(effect: Effect) -> Figure:
    """Each metric's shift with its 95% interval, over its controls' shifts and its equivalence bound."""
    figure = Figure(figsize=(5.2, 0.6 + 0.65 * len(effect.metrics)), dpi=150, layout="constrained")
    rows = figure.subplots(len(effect.metrics), squeeze=False)[:, 0]
    for axes, (name, metric) in zip(rows, effect.metrics.items(), strict=True):
        axes.axvline(0, color=GREY, linewidth=0.7)
        axes.hlines(0, *metric.interval, color=BLUE, linewidth=2)
        axes.plot(metric.shift, 0, "o", color=BLUE, label="edit")
        offsets = np.linspace(0.35, 0.75, len(metric.control_shifts))
        axes.plot(metric.control_shifts, offsets, ".", color=GREY, alpha=0.7, label="controls")
        if metric.direct_shift is not None:
            axes.plot(metric.direct_shift, 0, "x", color=ORANGE, label="direct effect")
        if metric.bound is not None:
            axes.axvspan(-metric.bound, metric.bound, color=GREY, alpha=0.2, lw=0, label="equivalence bound")
        axes.set_yticks([0], [f"{name}\n{metric.verdict}"])
        axes.set(ylim=(1, -0.5))
    rows[0].set_title("Mean shifts, with 95% intervals")
    figure.legend(*rows[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=8)
    return figure


@styled
def plot_reach(effect: Effect, *, axes: Axes | None = None) -> Figure:
    """Reach against the size of the margin. Only a prompt above the diagonal could have flipped."""
    axes = axes or new_axes()
    least = (effect.gate.threshold or 1e-3) / 10  # zeros are drawn here
    points = np.abs(np.array([(r.clean_margin, r.reach, r.floor) for r in effect.records], float)).clip(least)
    passed = np.array([r.passed for r in effect.records])
    changed = np.array([r.edited_choice != r.clean_choice for r in effect.records])
    size = 14 if len(points) < 500 else 3
    axes.scatter(
        points[:, 0], points[:, 2], s=3 * size, marker="_", color="black", lw=0.7, label="noise floor"
    )
    for label, color, rows in (
        ("did not pass", GREY, ~passed),
        ("same answer", BLUE, passed & ~changed),
        ("changed", ORANGE, passed & changed),
    ):
        if rows.any():
            axes.scatter(points[rows, 0], points[rows, 1], s=size, color=color, alpha=0.7, lw=0, label=label)
    ends = [points[:, 0].min() / 2, points[:, 0].max() * 2]
    axes.loglog(ends, ends, "--", color=GREY, linewidth=1, label="reach = margin")
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=8))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter("{x:g}")
    figure = finish(axes, "Reach against margin", "size of the clean margin", "reach")
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), markerscale=(14 / size) ** 0.5)
    return figure


@styled
def plot_curve(curve: Curve, *, axes: Axes | None = None) -> Figure:
    """Lines by layer or dose, with a gap where a value does not exist."""
    axes = axes or new_axes()
    labelled = any(isinstance(x, str) for x in curve.x)
    x: list[Any] = list(range(len(curve.x)) if labelled else curve.x)
    gap = 0.08 if labelled and curve.bounds else 0  # so that one line's bounds do not hide another's
    for i, (name, values) in enumerate(curve.lines.items()):
        positions = np.add(x, gap * (i - (len(curve.lines) - 1) / 2))
        [line] = axes.plot(positions, np.array(values, dtype=float), "o-", markersize=4, label=name)
        if name in curve.bounds:
            low, high = np.array([pair or (None, None) for pair in curve.bounds[name]], dtype=float).T
            axes.vlines(positions, low, high, color=line.get_color(), alpha=0.35, linewidth=3)
    if curve.mark in curve.x:
        axes.axvline(x[list(curve.x).index(curve.mark)], color=GREY, linestyle=":")
    if labelled:
        axes.set_xticks(x, map(str, curve.x), rotation=35, ha="right", rotation_mode="anchor")
    elif all(isinstance(value, int) for value in x):
        axes.locator_params(axis="x", integer=True)
    return finish(axes, curve.title, curve.x_label, curve.y_label)


@styled
def plot_grid(grid: Grid, *, axes: Axes | None = None) -> Figure:
    """A heat map of the shifts. A no-op is grey, a confirmed cell has a dot, and another tested cell a cross."""
    axes = axes or new_axes(4.2)
    shifts = np.ma.masked_where(np.equal(grid.passing_counts, 0), grid.shifts)
    total = grid.total.metrics[grid.metric]
    limit = np.abs(shifts).max() or 1
    image = axes.imshow(shifts, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    axes.set_facecolor("#c4c7cc")
    bar = axes.figure.colorbar(image, ax=axes, label=f"shift of {grid.metric}", pad=0.03, fraction=0.05)
    if grid.has_shares:
        shares = bar.ax.secondary_yaxis(
            "left",
            (lambda y: np.asarray(y, float) / total.shift, lambda y: np.asarray(y, float) * total.shift),
        )
        shares.set_ylabel("share recovered")
        shares.yaxis.set_major_formatter(PercentFormatter(1))
    confirmed = grid.confirmed_cells
    for cell in grid.tested_cells:
        axes.plot(*cell[::-1], "o" if cell in confirmed else "X", color="white", markeredgecolor="black")
    columns = range(0, len(grid.labels), 1 + len(grid.labels) // 25)
    axes.set_xticks(columns, [grid.labels[i] for i in columns], rotation=90 * (grid.over == "positions"))
    axes.yaxis.set_major_locator(MaxNLocator(16, integer=True))
    legend = ["grey: no-op"] * np.ma.is_masked(shifts) + ["dot: confirmed on held-out prompts"] * bool(
        confirmed
    )
    legend += ["cross: not confirmed"] * (len(confirmed) < len(grid.tests))
    axes.figure.supxlabel("; ".join(legend), fontsize=8)
    x_label = {"heads": "head", "positions": "position, with the first prompt's token"}.get(grid.over, "")
    return finish(axes, f"Activation patching over {grid.over}", x_label, "layer")
