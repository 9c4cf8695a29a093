"""Packs runs into passes, and measures them with one copy to the host."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from studylib.engine.batch import Batch
from studylib.engine.executor import BatchExecutor, Run
from studylib.engine.metrics import MetricFunction
from studylib.engine.paths import apply_to_clean, compute_stream_change, route_to_heads, route_to_logits
from studylib.engine.reducer import LogitReducer, Readout, Tables, create_not_finite_error
from studylib.engine.steps import Read, Step, create_constant_step

LOGITS_PER_TOKEN = 2**14  # a pass of n tokens may hold n times this many logits at once

type Output = tuple[int, np.ndarray, Tensor]
"""A run's index, the scored rows that it affects, and the last block's output there."""


@dataclass(frozen=True)
class EditMeasurement:
    """`intended` and `size` are by prompt. `norms` has each step's nodes and the norms that arrived there."""

    readout: Readout
    intended: np.ndarray
    size: np.ndarray
    norms: Sequence[tuple[np.ndarray, np.ndarray]] = ()

    def compute_coverage(self, batch: Batch) -> np.ndarray:
        """By prompt, the share of its scored tokens that a changed token precedes; 1 if it has choices."""
        changed = [nodes[norms > 0] for nodes, norms in self.norms if norms.any()]
        if batch.targets.has_choices or not changed:
            return np.ones(len(batch.prompts))
        is_reached = batch.tree.get_downstream_mask(np.concatenate(changed))[batch.scored_nodes]
        return np.bincount(batch.targets.prompt, is_reached[batch.targets.row]) / np.bincount(
            batch.targets.prompt
        )


def get_max_logit_rows(budget: int, vocabulary_size: int) -> int:
    return max(1, budget * LOGITS_PER_TOKEN // vocabulary_size)


def create_reducer(executor: BatchExecutor, metrics: Mapping[str, MetricFunction]) -> LogitReducer:
    prompts = executor.batch.prompts
    vocabulary_size = len(executor.runner.model.get_output_embeddings().weight)
    return LogitReducer(
        executor.batch.targets,
        lambda rows: executor.runner.compute_logits(executor.select_rows(executor.final_states, rows)),
        get_max_logit_rows(executor.budget, vocabulary_size),
        metrics,
        *zip(*((tokens.prompt, tokens.id, tokens.index) for tokens in prompts), strict=True),
    )


def prune_runs(executor: BatchExecutor, reducer: LogitReducer, runs: Sequence[Run]) -> list[Run]:
    """A run's first steps act on clean activations, so the nodes that they leave unchanged are known early."""
    norms: dict[Step, np.ndarray] = {}
    deltas: dict[Step, Tensor] = {}

    def evaluate(step: Step) -> None:
        def compute_delta(read: Read) -> Tensor:
            deltas[step] = step.compute_delta(read)
            return deltas[step]

        norms[step] = np.zeros((2, len(step.nodes)))
        report = lambda _, values: reducer.transfer.add(norms[step], ..., values)  # noqa: E731
        apply_to_clean(executor, [replace(step, compute_delta=compute_delta)], step.nodes, report)

    for run in runs:
        # Locations of one width at one tap never overlap.
        _, first_steps = next(groupby(run.steps, key=lambda step: (step.location.tap, step.location.width)))
        for step in first_steps:
            if len(step.nodes):
                evaluate(step)
    reducer.transfer.flush()

    def prune(step: Step) -> Step:
        changed, delta = np.flatnonzero(norms[step][1] != 0), deltas.pop(step)
        delta = executor.select_rows(delta.expand(len(step.nodes), -1), changed) if delta.ndim == 2 else delta
        return create_constant_step(step.location, step.nodes[changed], delta)

    return [
        replace(
            run,
            steps=[prune(step) if step in norms else step for step in run.steps],
            intended_nodes=[step.nodes[norms[step][0] != 0] for step in run.steps if step in norms],
        )
        for run in runs
    ]


def measure_runs(
    executor: BatchExecutor, reducer: LogitReducer, runs: Sequence[Run], advance: Callable[[int], object]
) -> list[EditMeasurement]:
    """Each run's measurement, in order. `advance` is called with the number of runs that a pass finished."""
    if not runs:
        return []
    batch, tables = executor.batch, reducer.create_tables(len(runs))
    norms = {step: np.zeros((2, len(step.nodes))) for run in runs for step in run.steps}

    def report(step: Step, values: Tensor) -> None:
        if step in norms:
            reducer.transfer.add(norms[step], ..., values)

    pending: list[Output] = []
    for outputs in _execute(executor, runs, report):
        pending += outputs
        if not executor.is_sparse or sum(len(rows) for _, rows, _ in pending) >= reducer.max_rows:
            _reduce(executor, reducer, tables, pending)
            pending = []
        advance(len(outputs))
    _reduce(executor, reducer, tables, pending)

    measurements = []
    for run, readout in zip(runs, reducer.read(tables, [run.name for run in runs]), strict=True):
        intended, squares = np.zeros((2, len(batch.tree)))
        for nodes in run.intended_nodes:
            intended[nodes] = 1
        for step in run.steps:
            intended[step.nodes] += norms[step][0]
            squares[step.nodes] += norms[step][1] ** 2
        size = np.sqrt(batch.sum_by_prompt(squares))
        for number in np.flatnonzero(~np.isfinite(size))[:1].tolist():
            raise create_not_finite_error(run.name, batch.prompts[number].id)
        step_norms = [(step.nodes, norms[step][1]) for step in run.steps]
        measurements.append(EditMeasurement(readout, batch.sum_by_prompt(intended) > 0, size, step_norms))
    return measurements


def _execute(
    executor: BatchExecutor, runs: Sequence[Run], report: Callable[[Step, Tensor], None]
) -> Iterator[list[Output]]:
    group: dict[int, tuple[Run, np.ndarray]] = {}

    def run_group() -> list[Output]:
        order = sorted(group, key=lambda index: group[index][0].steps[0].location.tap)
        outputs = executor.run_together([group.pop(i) for i in order], executor.batch.scored_nodes, report)
        return [(index, *output) for index, output in zip(order, outputs, strict=True)]

    for index, run in enumerate(runs):
        if not any(len(step.nodes) for step in run.steps):
            yield [(index, np.zeros(0, int), executor.final_states[:0])]
            continue
        if run.receivers is not None:
            change = compute_stream_change(executor, run, report)
            if not run.receivers:
                yield [(index, *route_to_logits(executor, *change))]
                continue
            run = route_to_heads(executor, run, *change)
        nodes = executor.get_affected_nodes(run)
        row_count = len(nodes) + sum(len(other) for _, other in group.values())
        if group and (row_count > executor.budget or not executor.is_sparse):
            yield run_group()
        group[index] = run, nodes
    if group:
        yield run_group()


def _reduce(executor: BatchExecutor, reducer: LogitReducer, tables: Tables, outputs: list[Output]) -> None:
    if not outputs:
        return
    indices, row_parts, state_parts = zip(*outputs, strict=True)
    runs = np.repeat(indices, [len(part) for part in row_parts])
    rows, states = np.concatenate(row_parts), torch.cat(state_parts)
    for start in range(0, len(rows), reducer.max_rows):
        part = slice(start, start + reducer.max_rows)
        reducer.add(tables, runs[part], rows[part], executor.runner.compute_logits(states[part]))
