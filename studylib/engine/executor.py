"""The clean pass over a batch, and edited passes that compute only what an edit can change."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from studylib.engine.attention import KeyValues, TreeAttention, use_tree_attention
from studylib.engine.batch import Batch, PositionSpec
from studylib.engine.steps import BoundSite, Step, create_hooks
from studylib.models.hook_points import Location
from studylib.models.images import Images
from studylib.models.runner import (
    EarlyExit,
    Runner,
    Tap,
    TapHooks,
    get_first_tensor,
    replace_first_tensor,
    to_device,
    wrap_forward,
)

# In the last block, these affect only their own token's output. The self-check verifies it.
OUTPUT_ONLY_MODULES = ("mlp", "self_attn.q_proj", "self_attn.o_proj", "attn.c_proj")


@dataclass(eq=False)
class Run:
    """One variant of the batch: `steps` in execution order, on the nodes of `node_mask` or on all.

    With `receivers`, the steps act only through the direct path to those locations, or with none to the logits.
    """

    name: str
    steps: list[Step]
    node_mask: np.ndarray | None = None
    receivers: tuple[Location, ...] | None = None
    intended_nodes: list[np.ndarray] = field(default_factory=list)  # where a pruned step intended a change


def get_resume_layer(tap: Tap) -> int:
    """The last block whose clean output an edit at `tap` can start from; -1 stands for the embeddings."""
    return tap.layer - bool(tap.module)


class BatchExecutor:
    """Runs the clean pass, and keeps in `clean` the tensors at `taps` for every node.

    With `resumable`, it also keeps what edited passes need to start at those taps, and the last block's
    output at the scored nodes, as `final_states`. Without, it stops at the last tap.
    """

    def __init__(
        self,
        runner: Runner,
        images: Images,
        batch: Batch,
        taps: Collection[Tap],
        budget: int,
        *,
        resumable: bool,
    ) -> None:
        self.runner = runner
        self.images = images
        self.batch = batch
        self.tree = batch.tree
        self.budget = budget
        self.device = runner.device
        self.last_layer = len(runner.blocks) - 1
        self.position = batch.tree.position
        self.prompt_index = batch.prompt_index
        # In half precision each shape rounds differently, so there every run repeats the clean pass's shapes.
        self.is_sparse = self.tree.shared and runner.is_float32
        self.embeddings = self._embed() if self.tree.image_token_mask.any() else None
        self.clean: dict[Tap, Tensor] = {}
        resume_layers = {get_resume_layer(tap) for tap in taps} if resumable else set()
        taps = {*taps, *(Tap(layer) for layer in resume_layers if layer >= 0)}
        first_layer = min(resume_layers, default=self.last_layer) if self.is_sparse else self.last_layer
        self.key_values: KeyValues = dict.fromkeys(range(first_layer + 1, self.last_layer + 1))

        def capture(tap: Tap, x: Tensor) -> Tensor:
            # Some blocks add to a sublayer's output in place.
            self.clean[tap] = x.clone() if tap.module else x
            if not resumable and len(self.clean) == len(taps):
                raise EarlyExit
            return x

        nodes, hooks = np.arange(len(self.tree)), {tap: partial(capture, tap) for tap in taps}
        needs_all_rows = any(tap.layer == self.last_layer for tap in taps)
        final_states = self.forward([nodes], [-1], hooks, None if needs_all_rows else batch.scored_nodes)
        if final_states is not None:
            self.final_states = self.select_rows(final_states, batch.scored_nodes)

    def get_nodes(self, spec: PositionSpec) -> np.ndarray:
        return self.batch.nodes[spec]

    def read_donors(self, site: BoundSite, nodes: np.ndarray) -> Tensor:
        return self.read_clean(site.source, self.batch.donor_nodes[site.spec][nodes])

    def read_clean(self, location: Location, nodes: np.ndarray) -> Tensor:
        return location.read(self.clean[location.tap], to_device(nodes, self.device))

    @staticmethod
    def select_rows(tensor: Tensor, rows: np.ndarray) -> Tensor:
        return tensor.index_select(0, to_device(rows, tensor.device))

    def get_affected_nodes(self, run: Run) -> np.ndarray:
        """The nodes that `run` has to compute."""
        mask = self.tree.get_downstream_mask(
            np.concatenate([np.zeros(0, int), *(s.nodes for s in run.steps)])
        )
        if mask.any() and not self.is_sparse:
            return np.arange(len(self.tree))
        return np.flatnonzero(mask if run.node_mask is None else mask & run.node_mask)

    def run_together(
        self,
        runs: Sequence[tuple[Run, np.ndarray]],
        output_nodes: np.ndarray,
        report: Callable[[Step, Tensor], None],
    ) -> list[tuple[np.ndarray, Tensor]]:
        """One pass for several runs, each with its affected nodes, sorted by their first tap.

        For each, returns the indices into `output_nodes` that it affects, and the last block's output there.
        """
        starts = np.cumsum([0, *(len(nodes) for _, nodes in runs)])
        layers = [get_resume_layer(run.steps[0].location.tap) if self.tree.shared else -1 for run, _ in runs]
        steps, indices, output_rows = [], [], []
        for (run, nodes), start in zip(runs, starts, strict=False):
            steps += [
                (step, start + np.searchsorted(nodes, step.nodes)) for step in run.steps if len(step.nodes)
            ]
            indices.append(np.flatnonzero(self.tree.get_mask(nodes)[output_nodes]))
            output_rows.append(start + np.searchsorted(nodes, output_nodes[indices[-1]]))
        rows = np.concatenate(output_rows)
        needs_all_rows = any(
            layer < self.last_layer == step.location.tap.layer
            for (run, _), layer in zip(runs, layers, strict=True)
            for step in run.steps
        )
        hooks = create_hooks(steps, self.device, report)
        states = self.forward([nodes for _, nodes in runs], layers, hooks, None if needs_all_rows else rows)
        assert states is not None
        return list(
            zip(indices, self.select_rows(states, rows).split([len(i) for i in indices]), strict=True)
        )

    def forward(
        self,
        run_nodes: Sequence[np.ndarray],
        resume_layers: Sequence[int],
        hooks: TapHooks,
        output_rows: np.ndarray | None = None,
    ) -> Tensor | None:
        """The last block's output for the concatenated `run_nodes`, valid at `output_rows` or everywhere.

        Run i enters after block `resume_layers[i]`, with that block's clean output. The layers ascend.
        """
        nodes, sizes = np.concatenate(run_nodes), [len(part) for part in run_nodes]
        inputs = self._create_inputs(nodes)
        if not self.tree.shared:
            return self.runner.run_blocks(inputs, hooks)
        row_layers, all_hooks = np.repeat(resume_layers, sizes), dict(hooks)
        attention = TreeAttention(
            self.tree, nodes, np.repeat(np.arange(len(sizes)), sizes), self.key_values, hooks
        )

        def enter(layer: int, x: Tensor) -> Tensor:
            entering = self.select_rows(self.clean[Tap(layer)], nodes[row_layers == layer])
            x = torch.cat([x, entering.to(x.device)]) if row_layers[0] < layer else entering
            return hooks[Tap(layer)](x) if Tap(layer) in hooks else x

        def call_block(
            layer: int, forward: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any
        ) -> Tensor:
            row_count, call_count = int(np.searchsorted(row_layers, layer)), attention.call_count
            if not row_count:
                return hidden
            if row_count < len(nodes):
                trim = partial(_trim_rows, len(nodes), row_count)
                hidden, (args, kwargs) = hidden[:, :row_count], tree_map_only(Tensor, trim, (args, kwargs))
            attention.layer = layer
            output = forward(hidden, *args, **kwargs)
            if attention.call_count != call_count + 1:
                raise TypeError(
                    f"block {layer} does not attend once through transformers' AttentionInterface"
                )
            return output

        all_hooks |= {Tap(layer): partial(enter, layer) for layer in resume_layers if layer >= 0}
        with ExitStack() as stack:
            stack.enter_context(use_tree_attention(self.runner, attention))
            if output_rows is not None and self.is_sparse:
                rows = output_rows[row_layers[output_rows] < self.last_layer]
                for name, module in self.runner.blocks[-1].named_modules():
                    if name in OUTPUT_ONLY_MODULES:
                        stack.enter_context(wrap_forward(module, partial(_call_on_rows, rows)))
            return self.runner.run_blocks(inputs, all_hooks, call_block)

    def _create_inputs(self, nodes: np.ndarray) -> dict[str, Tensor]:
        tree = self.tree
        arrays = {"input_ids": tree.ids[nodes]} if self.embeddings is None else {}
        shape = (1, len(nodes)) if tree.shared else tree.valid.shape
        if tree.shared:
            arrays |= {"position_ids": tree.position[nodes], "attention_mask": np.ones(shape)}
        else:
            arrays["attention_mask"] = tree.valid
            if any(sequence.image and sequence.image.bidirectional for sequence in tree.sequences):
                arrays["token_type_ids"] = tree.image_token_mask
        inputs = {k: to_device(v.reshape(shape).astype(np.int64), self.device) for k, v in arrays.items()}
        if self.embeddings is not None:
            inputs["inputs_embeds"] = self.select_rows(self.embeddings, nodes).unflatten(0, shape)
        return inputs

    def _embed(self) -> Tensor:
        tree = self.tree
        embeddings = self.runner.model.get_input_embeddings()(to_device(tree.ids, self.device))
        for i in np.unique(tree.sequence[tree.image_token_mask[tree.sequence, tree.position]]).tolist():
            image = tree.sequences[i].image
            assert image is not None
            nodes = tree.node[i, tree.image_token_mask[i]]
            features = self.images.features(image, self.runner.model)
            if len(nodes) != len(features):
                raise ValueError(
                    f"A prompt has {len(nodes)} image tokens, but its image gives {len(features)}."
                )
            embeddings[to_device(nodes, self.device)] = to_device(features, self.device).to(embeddings.dtype)
        return embeddings


def _trim_rows(total_count: int, row_count: int, tensor: Tensor) -> Tensor:
    return tensor[:, :row_count] if tensor.shape[:2] == (1, total_count) else tensor


def _call_on_rows(rows: np.ndarray, forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Apply the position-wise `forward` to `rows` only; other rows are zero. With extra arguments, apply it to all."""
    if args or kwargs or x.ndim != 3 or not len(rows):
        return forward(x, *args, **kwargs)
    index = to_device(rows, x.device)
    output = forward(x.index_select(1, index))
    values = get_first_tensor(output).view(1, len(rows), -1)
    scattered = values.new_zeros(*x.shape[:2], values.shape[-1]).index_copy_(1, index, values)
    return replace_first_tensor(output, scattered)
