"""Activation patching of every head, MLP, or layer and position, and a held-out test of the largest cells."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from studylib.edits.vectors import patch
from studylib.engine.edit import Edit
from studylib.engine.metrics import BUILT_IN_METRICS, MetricFunction
from studylib.engine.subject import Prompts, Subject
from studylib.evidence.gate import InvalidIntervention
from studylib.evidence.grid import Cell, Grid
from studylib.evidence.planning import controls_needed
from studylib.fingerprint import compute_fingerprint
from studylib.models.hook_points import MLP, Head
from studylib.models.positions import Positions, freeze_positions, get_per_prompt_positions
from studylib.models.tokenization import TokenizedPrompt
from studylib.prompts.prompt import Prompt

Over = Literal["heads", "mlps", "positions"]
type Metrics = Mapping[str, MetricFunction] | None


def validate_metric(metric: str, metrics: Metrics, prompts: Sequence[TokenizedPrompt]) -> None:
    names = ["margin"] * bool(prompts[0].choices) + [m.name for m in BUILT_IN_METRICS] + list(metrics or ())
    if metric not in names:
        raise ValueError(f"metric must be one of {names} for these prompts, not {metric!r}.")


def measure_grid(
    subject: Subject,
    prompts: Prompts,
    donors: Sequence[Prompt],
    *,
    over: Over,
    metric: str = "margin",
    positions: Positions = "all",
    metrics: Metrics = None,
) -> Grid:
    """Patches each cell of prompt i from `donors[i]`, with no controls: one edit a cell, in one `compare`.

    Heads and MLPs are patched at `positions`. With `over="positions"`, a cell is one block's output at one of
    `positions`. `metric` is the name of a built-in metric, or of one of `metrics`.
    """
    if over not in get_args(Over):
        raise ValueError(f"over must be one of {get_args(Over)}, not {over!r}.")
    encoded, positions = subject.encode(prompts), freeze_positions(positions)
    validate_metric(metric, metrics, encoded)
    is_shared = isinstance(positions, str | tuple) and get_per_prompt_positions(positions) is None
    stored: Any = positions if is_shared else (positions,) if isinstance(positions, int) else None
    counts, labels = [1] * subject.layers, ["MLP"]
    if over == "heads":
        counts = [block.head_count for block in subject.engine.model.get_structure()]
        labels = list(map(str, range(max(1, *counts))))
    elif over == "positions":
        positions = _select_columns(positions, encoded)
        tokenizer = subject.engine.tokenizer.tokenizer
        labels = [f"{i} {tokenizer.decode(encoded[0].ids[i]).strip()}" for i in positions]
        counts = [len(labels)] * subject.layers
    cells = [(layer, column) for layer, count in enumerate(counts) for column in range(count)] or [(0, 0)]
    edits = [_create_edit(over, cell, donors, positions) for cell in cells]
    encoded_donors = subject.encode(donors)
    is_aligned = [len(t.ids) for t in encoded] == [len(t.ids) for t in encoded_donors]
    edits.append(patch(range(subject.layers), donors, positions=slice(None) if is_aligned else "last"))
    *effects, total = subject.compare(edits, prompts, controls=0, metrics=metrics, direct=False)
    shifts = np.zeros((subject.layers, len(labels), len(encoded)))
    passing_counts = np.zeros(shifts.shape[:2], int)
    for cell, effect in zip(cells, effects, strict=True):
        shifts[cell] = effect.metrics[metric].shifts
        passing_counts[cell] = sum(r.passed for r in effect.records)
    if not passing_counts.any():
        raise InvalidIntervention(
            f"None of the {len(cells)} patches passed the gate on any prompt. "
            "Use donors that differ from the prompts at or before `positions`."
        )
    total = replace(total, edit="patch every block's output", family_size=1)
    keys = tuple(_get_selection_keys([*encoded, *encoded_donors]))
    grid = Grid(over, metric, stored, tuple(labels), shifts.tolist(), passing_counts.tolist(), total, keys)
    return replace(grid, has_donor_total=_reaches_donor_value(metric, encoded, is_aligned=is_aligned))


def confirm_cells(
    subject: Subject,
    grid: Grid,
    prompts: Prompts,
    donors: Sequence[Prompt],
    *,
    count: int = 3,
    positions: Positions | None = None,
    metrics: Metrics = None,
) -> Grid:
    """`grid` with its `count` largest cells tested on held-out `prompts`, as one family.

    Each cell gets the 20 * `count` - 1 controls that an adjusted p of 0.05 needs. `positions` is required if
    the grid's were a span, a slice or by prompt.
    """
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"count must be a positive integer, not {count!r}.")
    encoded, cells = subject.encode(prompts), grid.find_largest(count)
    validate_metric(grid.metric, metrics, encoded)
    keys = _get_selection_keys(encoded)
    for key in sorted(keys.keys() & set(grid.selection_keys))[:1]:
        raise ValueError(
            f"Prompt {keys[key]!r} is not held out: the grid has it or its cluster as a prompt or donor."
        )
    if (positions := grid.positions if positions is None else positions) is None:
        raise ValueError(
            "The grid's positions were a span, a slice or by prompt. Pass positions for the held-out prompts."
        )
    if grid.over == "positions":
        positions = _select_columns(freeze_positions(positions), encoded)
        if len(positions) != len(grid.labels):
            raise ValueError(
                f"positions selects {len(positions)} tokens of the held-out prompts, but the grid has "
                f"{len(grid.labels)} columns. Pass positions with one index for each column."
            )
    edits = [_create_edit(grid.over, cell, donors, positions) for cell in cells]
    controls = controls_needed(len(cells), alpha=subject.gate.alpha)
    tests = subject.compare(edits, prompts, controls=controls, metrics=metrics, direct=False)
    return replace(grid, tested_cells=tuple(cells), tests=tuple(tests))


def _reaches_donor_value(metric: str, prompts: Sequence[TokenizedPrompt], *, is_aligned: bool) -> bool:
    """Whether `total` patches every token that `metric` reads. A choice's later tokens attend to the prompt's."""
    if not prompts[0].choices:
        return is_aligned or metric not in [m.name for m in BUILT_IN_METRICS]
    return metric not in ("margin", "loss") or all(len(choice) == 1 for t in prompts for choice in t.choices)


def _create_edit(over: str, cell: Cell, donors: Sequence[Prompt], positions: Any) -> Edit:
    layer, column = cell
    if over == "positions":
        return patch(layer, donors, positions=positions[column])
    return patch(Head(layer, column) if over == "heads" else MLP(layer), donors, positions=positions)


def _select_columns(positions: Any, prompts: Sequence[TokenizedPrompt]) -> tuple[int, ...]:
    lengths = sorted({len(tokens.ids) for tokens in prompts})
    if positions == "all" or isinstance(positions, slice):
        if len(lengths) > 1:
            raise ValueError(
                f"A grid over these positions needs prompts of one length, not {lengths}. "
                "Measure each length separately, or count from the end, as in positions=range(-5, 0)."
            )
        positions = tuple(range(lengths[0])[slice(None) if positions == "all" else positions])
    columns = (-1,) if positions == "last" else positions if isinstance(positions, tuple) else (positions,)
    if not columns or not all(isinstance(i, int) and -lengths[0] <= i < lengths[0] for i in columns):
        raise ValueError(
            f"positions must be indices into {lengths[0]} tokens, one a column, not {positions!r}."
        )
    return columns


def _get_selection_keys(prompts: Sequence[TokenizedPrompt]) -> dict[str, str]:
    """The id of a prompt for each token sequence and each cluster label."""
    keys = {str(compute_fingerprint(tokens.key))[:16]: tokens.id for tokens in prompts}
    return keys | {f"cluster {t.prompt.cluster}": t.id for t in prompts if t.prompt.cluster is not None}
