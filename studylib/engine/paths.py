"""Direct paths: what a run's steps write to the residual stream, delivered to the logits or to later heads."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from studylib.engine.executor import BatchExecutor, Run
from studylib.engine.steps import Read, Step
from studylib.models.hook_points import Location
from studylib.models.runner import EarlyExit, Tap, to_device


def apply_to_clean(
    executor: BatchExecutor,
    steps: Sequence[Step],
    nodes: np.ndarray,
    report: Callable[[Step, Tensor], None],
    offset: Tensor | int = 0,
) -> tuple[Tensor, Tensor]:
    """The clean tensor at the steps' one tap and at `nodes`; and that tensor plus `offset`, after the steps."""
    tap = steps[0].location.tap
    taps = {tap, *(source.tap for step in steps for source in step.sources)}
    tensors = {key: executor.select_rows(executor.clean[key], nodes) for key in taps}
    before, tensors[tap] = tensors[tap], tensors[tap] + offset
    for step in steps:
        report(step, step.apply(tensors, np.searchsorted(nodes, step.nodes), executor.device))
    return before, tensors[tap]


def compute_stream_change(
    executor: BatchExecutor, run: Run, report: Callable[[Step, Tensor], None]
) -> tuple[np.ndarray, Tensor]:
    """The edited nodes, and what the steps add to the stream there while everything else keeps its clean value."""
    steps = [step for step in run.steps if len(step.nodes)]
    nodes = reduce(np.union1d, [step.nodes for step in steps])
    changes: dict[tuple[int, str], tuple[float, Tensor]] = {}  # by the module whose output enters the stream
    for tap, group in groupby(steps, key=lambda step: step.location.tap):
        same_tap = list(group)
        sublayer = same_tap[0].location.sublayer
        key = tap.layer, sublayer.output if sublayer else ""
        if not sublayer:  # a block's output already holds what earlier senders added
            changes = {key: (1.0, _sum_changes(changes, executor.device))} if changes else {}
        before, after = apply_to_clean(executor, same_tap, nodes, report, changes.get(key, (1, 0))[1])
        if sublayer and sublayer.projection and tap.side == "input":
            for name in (sublayer.projection, *sublayer.post_norms):
                module = executor.runner.blocks[tap.layer].get_submodule(name)
                before, after = module(before), module(after)
        changes[key] = sublayer.multiplier if sublayer else 1.0, after - before
    return nodes, _sum_changes(changes, executor.device)


def _sum_changes(changes: dict[tuple[int, str], tuple[float, Tensor]], device: torch.device) -> Tensor:
    return reduce(torch.add, (factor * change.to(device) for factor, change in changes.values()))


def route_to_logits(executor: BatchExecutor, nodes: np.ndarray, change: Tensor) -> tuple[np.ndarray, Tensor]:
    """The scored rows that `change` reaches, and the last block's output there."""
    scored = executor.batch.scored_nodes
    rows = np.flatnonzero(np.isin(scored, nodes))
    states = executor.select_rows(executor.final_states, rows)
    states += executor.select_rows(change, np.searchsorted(nodes, scored[rows]))
    if executor.is_sparse:
        return rows, states
    all_states = executor.final_states.index_copy(0, to_device(rows, states.device), states)
    return np.arange(len(scored)), all_states


def route_to_heads(executor: BatchExecutor, run: Run, nodes: np.ndarray, change: Tensor) -> Run:
    """A run that gives each receiver the value that it computes from its clean input plus `change`."""
    steps = []
    for layer, group in groupby(sorted(run.receivers or ()), key=lambda location: location.tap.layer):
        receivers = list(group)
        inputs = _compute_head_inputs(executor, {r.tap for r in receivers}, layer, nodes, change)
        index = torch.arange(len(nodes), device=executor.device)
        steps += [
            Step(r, nodes, partial(_get_difference, r, r.read(inputs[r.tap], index))) for r in receivers
        ]
    return Run(run.name, steps, run.node_mask)


def _get_difference(location: Location, values: Tensor, read: Read) -> Tensor:
    return values - read(location)


def _compute_head_inputs(
    executor: BatchExecutor, taps: set[Tap], layer: int, nodes: np.ndarray, change: Tensor
) -> Mapping[Tap, Tensor]:
    captured: dict[Tap, Tensor] = {}

    def capture(tap: Tap, x: Tensor) -> Tensor:
        captured[tap] = x
        if len(captured) == len(taps):
            raise EarlyExit
        return x

    hooks = {tap: partial(capture, tap) for tap in taps}
    executor.forward([nodes], [layer - 1], {**hooks, Tap(layer - 1): lambda x: x + change.to(x)})
    return captured
