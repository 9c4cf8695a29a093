"""Attention over the nodes of a tree, packed in one row without padding.

The model's own mask rule and kernel do the work. This module only gathers, for each tile of queries, the
keys of their ancestors: fresh ones from this pass, and the rest from the clean pass.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from studylib.engine.tree import PrefixTree
from studylib.models.runner import Runner, TapHooks, to_device

NAME = "studylib_tree"
SIDES = ("query", "key", "value")
KeyValues = dict[int, tuple[Tensor, Tensor] | None]


@dataclass(eq=False)
class MaskRule:
    """Stands in for a mask: the model's own test of whether one position may attend to another."""

    allows: Callable[..., Tensor]


@dataclass
class Tiles:
    """Tiles of one shape: rows of the pass, slots of keys, and which key is which query's ancestor."""

    queries: Tensor
    keys: Tensor
    outputs: Tensor
    related: Tensor
    query_positions: Tensor
    key_positions: Tensor
    masks: dict[tuple[MaskRule, torch.device], Tensor] = field(default_factory=dict)

    def get_mask(self, rule: MaskRule, like: Tensor) -> Tensor:
        if (rule, like.device) not in self.masks:
            zero, queries = self.keys.new_zeros(()), self.query_positions[:, :, None]
            # An ancestor at a later position shares an image with the query, and no window hides it.
            allowed = self.related & rule.allows(
                zero, zero, queries, self.key_positions[:, None].minimum(queries)
            )
            mask = torch.zeros_like(allowed, dtype=like.dtype).masked_fill_(
                ~allowed, torch.finfo(like.dtype).min
            )
            self.masks[rule, like.device] = mask[:, None].to(like.device)
        return self.masks[rule, like.device]


class TreeAttention:
    """Row i of the pass is node `nodes[i]` in run `runs[i]`. A run sees its own rows in place of clean ones.

    `clean` holds the clean pass's keys and values by layer. An entry that is None is filled by this pass.
    Of `hooks`, those on queries, keys and values are applied here.
    """

    def __init__(
        self, tree: PrefixTree, nodes: np.ndarray, runs: np.ndarray, clean: KeyValues, hooks: TapHooks
    ) -> None:
        self.hooks = {(tap.layer, tap.side): hook for tap, hook in hooks.items()}
        self.tree, self.nodes, self.runs, self.clean = tree, nodes, runs, clean
        self.offset = len(tree) if len(nodes) < len(tree) * (runs.max() + 1) else 0
        self.slot = np.tile(np.arange(len(tree)), (runs.max() + 1, 1))
        self.slot[runs, nodes] = self.offset + np.arange(len(nodes))
        self.layer, self.call_count, self.row_count = 0, 0, 0
        self.tiles: list[Tiles] = []

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, **options: Any
    ) -> Tensor:
        self.call_count += 1
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        clean = self.clean.get(self.layer) or ()
        if not clean and self.layer in self.clean:
            self.clean[self.layer] = key, value
        if any((self.layer, side) in self.hooks for side in SIDES):
            # Each query head gets its own copy of a grouped key and value, so that it can be edited alone.
            group_size, module = query.shape[1] // key.shape[1], copy.copy(module)
            module.num_key_value_groups = 1
            key, value, *clean = (x.repeat_interleave(group_size, dim=1) for x in (key, value, *clean))  # type: ignore[assignment]
            query, key, value = map(self._apply_hook, SIDES, (query, key, value))
        if len(query) > self.row_count:
            # Runs enter layer by layer. On a GPU planning costs more than attention, so it plans ahead.
            ahead = min(len(self.runs), len(query) if query.is_cpu else 2 * len(query))
            self.row_count = int(np.searchsorted(self.runs, self.runs[ahead - 1], "right"))
            self.tiles = self._plan_tiles(query.device)
        if clean and self.offset:
            key, value = torch.cat([clean[0], key]), torch.cat([clean[1], value])
        output = query.new_empty(self.row_count + 1, query.shape[1], value.shape[-1])  # and a row for padding
        for tiles in self.tiles:
            rows, slots = tiles.queries.to(query.device), tiles.keys.to(query.device)
            if len(query) < self.row_count:  # rows that have not entered yet compute a value that is dropped
                rows, slots = rows.clamp(max=len(query) - 1), slots.clamp(max=len(key) - 1)
            gathered = (_gather(query, rows), _gather(key, slots), _gather(value, slots))
            result = _call_kernel(module, *gathered, tiles.get_mask(rule, query), options)
            output.index_copy_(0, tiles.outputs.to(query.device).flatten(), result.flatten(0, 1))
        return output[None, : len(query)]

    def _apply_hook(self, side: str, x: Tensor) -> Tensor:
        hook = self.hooks.get((self.layer, side))
        return hook(x.flatten(1)).view(x.shape) if hook else x

    def _plan_tiles(self, device: torch.device) -> list[Tiles]:
        tree, nodes, runs = self.tree, self.nodes[: self.row_count], self.runs[: self.row_count]
        columns = np.arange(tree.node.shape[1])
        count = -(-self.row_count // max(48, len(columns) // 6))
        order = np.lexsort((nodes, runs, tree.branch[nodes]))  # neighbours have most ancestors in common
        padding, planned = (0, -self.row_count % count), []
        for outputs in np.pad(order, padding, constant_values=self.row_count).reshape(count, -1):
            # Written twice, a gradient would double.
            rows = np.where(outputs < self.row_count, outputs, order[-1])
            tile_nodes, tile_runs = nodes[rows], runs[rows, None]
            paths, limits = tree.node[tree.sequence[tile_nodes]], tree.limit[tile_nodes, None]
            ancestors = np.where(columns > limits, -1, self.slot[tile_runs, paths])
            position = np.full(self.offset + self.row_count + 1, -1)
            position[ancestors] = columns
            keys = np.flatnonzero(position[:-1] >= 0)
            related = ancestors[:, position[keys]] == keys
            planned.append((rows, keys, outputs, related, tree.position[tile_nodes], position[keys]))

        planned.sort(key=lambda tile: -len(tile[1]))
        tiles = []
        while planned:  # tiles with about as many keys share a call, padded with keys that nothing attends to
            size = sum(len(tile[1]) >= 0.7 * len(planned[0][1]) for tile in planned)
            parts = [_stack_padded(arrays) for arrays in zip(*planned[:size], strict=True)]
            tiles.append(Tiles(*(to_device(part, device) for part in parts)))  # type: ignore[arg-type]
            del planned[:size]
        return tiles


def _stack_padded(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    stack = np.zeros((len(arrays), *arrays[0].shape), arrays[0].dtype)
    for row, array in zip(stack, arrays, strict=True):
        row[..., : array.shape[-1]] = array
    return stack


def _gather(states: Tensor, index: Tensor) -> Tensor:
    return states.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _call_kernel(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]
) -> Tensor:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, mask, **options)[0]
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=options.get("scaling"), enable_gqa=True
    ).transpose(1, 2)


@contextmanager
def use_tree_attention(runner: Runner, attention: TreeAttention) -> Iterator[None]:
    """Route the attention of the runner's replica through `attention`."""
    configs = [runner.model.config.get_text_config(), runner.model.get_decoder().config]
    implementations = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            vars(config).update(_attn_implementation_internal=NAME, _tree_attention=attention)
        yield
    finally:
        for config, implementation in zip(configs, implementations, strict=True):
            vars(config).update(_attn_implementation_internal=implementation, _tree_attention=None)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: MaskRule, **options: Any
) -> Any:
    return module.config._tree_attention(module, query, key, value, attention_mask, **options), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, lambda mask_function, **_: MaskRule(mask_function))
