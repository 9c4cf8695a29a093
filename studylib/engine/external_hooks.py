"""Measures the user's own hooks by observing the residual stream.

They see unpadded sequences only. A second pass, without them, is forced through the same states: what it has
to add after each block is what they injected there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from studylib.engine.edit import ExternalEdit
from studylib.engine.executor import BatchExecutor
from studylib.engine.reducer import LogitReducer, create_not_finite_error
from studylib.engine.runs import EditMeasurement
from studylib.engine.self_check import create_stock_inputs
from studylib.evidence.gate import InvalidIntervention
from studylib.models.language_model import LanguageModel
from studylib.models.replica import allow_hook, get_hook_tables, is_user_hook
from studylib.models.runner import Tap, get_first_tensor

UNMATCHED_NOTE = (
    "the hooks act after the last block, on the final norm or the output head, where no matched control exists; "
    "pass your own as controls=[...]"
)
END_DEPENDENCE = (
    "when a choice of several tokens follows it, so the hooks count positions from the end, or are random. "
    "Use choices of one token, or a built-in edit."
)
ROW_DEPENDENCE = (
    "in a batch than alone, so the hooks ignore `indices`, take output[0] of a tensor, or are random. "
    "Select each row's data by `indices`."
)


@dataclass(frozen=True)
class Observation:
    """`logits` is [sequences, scored positions, vocabulary], and `norms` [layers, sequences, tokens].

    By sequence, `late_change` is the norm of the logits' change that the stream does not explain.
    """

    logits: Tensor
    norms: np.ndarray
    late_change: np.ndarray


def measure_external(
    model: LanguageModel, executor: BatchExecutor, reducer: LogitReducer, edit: ExternalEdit
) -> EditMeasurement:
    batch, tree, runner = executor.batch, executor.tree, executor.runner
    tables, tolerance = reducer.create_tables(1), max(1e-4, 12 * runner.eps)
    norms, late_change = np.zeros((len(runner.blocks), len(tree)), np.float32), np.zeros(len(batch.prompts))
    probe_logits, is_row_checked = _compute_probe_logits(model), False
    observe = partial(_observe, model, executor, edit)
    for numbers, sequences, first_scored in _group_sequences(executor, reducer.max_rows, edit.is_batched):
        nodes, tokens = tree.node[sequences, : tree.lengths[sequences[0]]], batch.prompts[numbers[-1]]
        observed = observe(numbers, sequences, nodes, first_scored)
        is_finite = np.isfinite(observed.norms.sum((0, 2)) + observed.late_change)
        if not is_finite.all():
            raise create_not_finite_error(edit.name, batch.prompts[numbers[int(is_finite.argmin())]].id)
        if len(numbers) > 1 and not is_row_checked:
            alone, is_row_checked = observe(numbers[-1:], sequences[-1:], nodes[-1:], first_scored), True
            _check_same_edit(edit, tokens.id, observed, alone, tolerance, ROW_DEPENDENCE)
        if nodes.shape[1] > len(tokens.ids):
            alone = observe(numbers, sequences, nodes[:, : len(tokens.ids)], first_scored)
            _check_same_edit(edit, tokens.id, observed, alone, tolerance, END_DEPENDENCE)
        logits = observed.logits.flatten(0, 1)
        if not runner.is_float32:  # an unpadded batch rounds differently from the tree, so take its change
            logits -= runner.run(
                _create_inputs(executor, sequences, nodes), _get_cells(nodes, first_scored), {}
            )
        is_edited = observed.norms.any((0, 2)) | (observed.late_change > 0)
        cells = np.flatnonzero(np.isin(nodes[:, first_scored:], batch.scored_nodes))
        for part in np.split(cells, range(reducer.max_rows, len(cells), reducer.max_rows)):
            rows = np.searchsorted(batch.scored_nodes, nodes[:, first_scored:].ravel()[part])
            clean, edited = reducer.get_clean_logits(rows), executor.select_rows(logits, part)
            edited = edited if runner.is_float32 else edited + clean
            mask = is_edited[part // observed.logits.shape[1]]
            changed, unchanged = np.flatnonzero(mask).tolist(), np.flatnonzero(~mask).tolist()
            _check_restored(edit, edited[unchanged], clean[unchanged], tolerance)
            if changed:
                reducer.add(tables, np.zeros(len(changed), int), rows[changed], edited[changed])
        for row, number in enumerate(numbers):
            norms[:, nodes[row]] = np.maximum(norms[:, nodes[row]], observed.norms[:, row])
            late_change[number] = max(late_change[number], observed.late_change[row])
    _check_restored(edit, _compute_probe_logits(model), probe_logits, 1e-5)
    size = np.maximum(np.sqrt(batch.sum_by_prompt(np.square(norms, dtype=float).sum(0))), late_change)
    norms *= not late_change.any()  # no control in the stream can match a change that is made after it
    by_layer = [(np.flatnonzero(row), row[row > 0]) for row in norms]
    return EditMeasurement(reducer.read(tables, [edit.name])[0], size > 0, size, by_layer)


def _group_sequences(
    executor: BatchExecutor, max_rows: int, is_batched: bool
) -> Iterator[tuple[list[int], list[int], int]]:
    """Batches of equal shape: each row's prompt and sequence, and the first position whose logits are read."""
    batch, groups = executor.batch, defaultdict(list)
    for number in np.argsort([tokens.index for tokens in batch.prompts]).tolist():
        tokens = batch.prompts[number]
        for sequence in batch.prompt_sequences[number]:
            first_scored = len(tokens.ids) - 1 if tokens.choices else 0
            key = int(executor.tree.lengths[sequence]), first_scored, tokens.image and tokens.image.text
            groups[key].append((number, sequence))
    for (length, first_scored, _), pairs in groups.items():
        size = (
            max(1, min(executor.budget // length, max_rows // (length - first_scored))) if is_batched else 1
        )
        for chunk in batched(pairs, size):
            yield [number for number, _ in chunk], [sequence for _, sequence in chunk], first_scored


def _create_inputs(executor: BatchExecutor, sequences: list[int], nodes: np.ndarray) -> dict[str, Tensor]:
    images = [executor.tree.sequences[i].image for i in sequences]
    return create_stock_inputs(executor.runner, executor.images, executor.tree.ids[nodes], images)


def _get_cells(nodes: np.ndarray, first_scored: int) -> np.ndarray:
    return np.arange(nodes.size).reshape(nodes.shape)[:, first_scored:].ravel()


def _compute_probe_logits(model: LanguageModel) -> Tensor:
    """The logits of a short fixed text, which show most changes to the model."""
    runner = model.create_runner()
    return runner.run(runner.get_inputs(np.arange(4)[None]), np.array([3]), {})


def _call_in_context[T](
    model: LanguageModel, edit: ExternalEdit, indices: list[int], function: Callable[[], T]
) -> T:
    """Hooks that the user's context leaves behind are removed, also after an interrupt, and refused."""
    tables = get_hook_tables(model.module)
    known = {key for _, hooks in tables for key in hooks}

    def remove_new_hooks() -> list[str]:
        new = [
            (name, t, key)
            for name, t in tables
            for key, h in t.items()
            if key not in known and is_user_hook(h)
        ]
        for _, hooks, key in new:
            del hooks[key]
        return [name for name, _, _ in new]

    try:
        with edit.make_context(indices) if edit.is_batched else edit.make_context():
            result = function()
        names = remove_new_hooks()
    except BaseException as error:
        remove_new_hooks()
        if isinstance(error, RuntimeError) and "dtype" in str(error):
            error.add_note('Hooks receive float32 activations, unless the Subject has precision="native".')
        raise
    if names:
        raise InvalidIntervention(f"{edit}: the context left a hook on {names[0]}. Remove it on exit.")
    return result


def _observe(
    model: LanguageModel,
    executor: BatchExecutor,
    edit: ExternalEdit,
    numbers: list[int],
    sequences: list[int],
    nodes: np.ndarray,
    first_scored: int,
) -> Observation:
    last = executor.last_layer
    inputs = _create_inputs(executor, sequences, nodes)
    cells = _get_cells(nodes, first_scored)
    states: dict[int, Tensor] = {}  # what the next block received
    unhooked: dict[int, Tensor] = {}  # a block's own output
    is_lost: list[Tensor] = []

    def call_block(layer: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if layer:
            own = unhooked.pop(layer - 1)
            is_lost.append(
                ((states[layer - 1] != own).any() & (hidden.to(own) == own).all()).to(executor.device)
            )
        states[layer - 1] = hidden.clone()
        output = forward(hidden, *args, **kwargs)
        unhooked[layer] = get_first_tensor(output).clone()
        return output

    def capture(layer: int, module: Any, args: Any, output: Any) -> None:
        states[layer] = get_first_tensor(output).clone()

    def run_hooked() -> Tensor:
        runner = model.create_runner(allow_hook)
        for layer, block in enumerate(runner.blocks):
            block.register_forward_hook(partial(capture, layer))
        return runner.run(inputs, cells, {}, call_block)

    logits = _call_in_context(model, edit, [executor.batch.prompts[n].index for n in numbers], run_hooked)
    for layer in torch.stack(is_lost).nonzero()[:1, 0].tolist() if is_lost else ():
        raise InvalidIntervention(
            f"The edit was lost: the output of block {layer} was changed, but block {layer + 1} received it "
            "unchanged. Look for a later hook that undoes the edit."
        )

    def differs(layer: int) -> Tensor:
        clean = executor.select_rows(executor.clean[Tap(layer)], nodes.ravel())
        distance = (states[layer].flatten(0, 1).to(clean) - clean).norm(dim=-1)
        return (distance > max(1e-4, 30 * executor.runner.eps) * clean.norm(dim=-1)).any().to(executor.device)

    # The replay starts at the first layer whose states clearly differ from the clean ones, if there is one.
    start = (
        int(torch.stack([differs(i) for i in range(last + 1)]).byte().argmax()) if executor.is_sparse else 0
    )
    norms = torch.zeros(last + 1, nodes.size, device=executor.device)

    def force(layer: int, x: Tensor) -> Tensor:
        edited = states[layer].to(x.device).view_as(x)
        norms[layer] = (edited.float() - x.float()).norm(dim=-1)
        return edited.to(x.dtype)

    def resume(layer: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(hidden, *args, **kwargs) if layer >= start else states[layer]

    replayed = executor.runner.run(
        inputs, cells, {Tap(i): partial(force, i) for i in range(start, last + 1)}, resume
    )
    late_change = (logits - replayed).view(len(nodes), -1).norm(dim=-1)
    norms_array = norms.view(-1, *nodes.shape).cpu().numpy()
    return Observation(logits.unflatten(0, (len(nodes), -1)), norms_array, late_change.cpu().numpy())


def _check_restored(edit: ExternalEdit, logits: Tensor, clean: Tensor, tolerance: float) -> None:
    if len(logits) and (logits - clean).norm() > tolerance * clean.norm():
        raise InvalidIntervention(f"{edit}: the context left the model changed. Undo the edit on exit.")


def _check_same_edit(
    edit: ExternalEdit,
    prompt_id: str,
    observed: Observation,
    alone: Observation,
    tolerance: float,
    cause: str,
) -> None:
    """`alone` observed the last sequences of `observed` again, or their first tokens."""
    _, sequence_count, token_count = alone.norms.shape
    norms = observed.norms[:, -sequence_count:, :token_count]
    gap = (observed.logits[-sequence_count:, 0] - alone.logits[:, 0]).norm()
    is_same = np.allclose(norms, alone.norms, rtol=0.1, atol=0.1 * max(norms.max(), alone.norms.max()))
    if not is_same or gap > tolerance * alone.logits[:, 0].norm():
        raise InvalidIntervention(f"{edit}: prompt {prompt_id!r} gets another edit {cause}")
