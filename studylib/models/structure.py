"""Finds each block's sublayers by running it: no table of model families is involved.

A sublayer's output is the last tensor on its branch before the residual addition. It is verified by
replacing it with two random tensors: the stream must change by one constant multiple of their difference.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from studylib.models.runner import Runner, Tap, get_first_tensor, replace_first_tensor, wrap_forward

PROBE_IDS = np.array([[5, 6, 7]])


@dataclass(frozen=True)
class Sublayer:
    """Submodules of a block, by name.

    `entry` receives the sublayer's input, from the norm `input_norm` if it has one. `projection` is its output
    projection, if it has exactly one. `post_norms` follow that, and the stream receives `multiplier` times
    the output of the module `output`.
    """

    entry: str
    input_norm: str | None
    projection: str | None
    post_norms: tuple[str, ...]
    output: str
    multiplier: float


@dataclass(frozen=True)
class BlockStructure:
    """`taps` has every submodule's input and output. `is_additive`: output = input + the sublayers' outputs."""

    block: nn.Module
    width: int
    taps: dict[tuple[str, str], Tap]
    attention: Sublayer | None
    mlp: Sublayer | None
    head_count: int
    is_additive: bool


@dataclass(frozen=True)
class Event:
    """A tensor that entered or left a submodule, as float32 [tokens, width]."""

    module: str
    side: str
    tensor: Tensor
    arguments: tuple[Tensor, ...] = ()


class AttentionDetector(TorchFunctionMode):
    """Reads the heads' number and query size from a softmax over tokens, and from the product before it."""

    head_count = query_size = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if not self.head_count and args and getattr(args[0], "ndim", 0) == 4:
            if name in ("matmul", "scaled_dot_product_attention"):
                self.query_size = args[0].shape[-1]
            if name in ("softmax", "scaled_dot_product_attention") and args[0].shape[2] == PROBE_IDS.size:
                self.head_count = args[0].shape[1]
        elif not self.head_count and name == "softmax" and args[0].shape[1:] == (PROBE_IDS.size,) * 2:
            self.head_count = len(args[0])  # the heads are folded into the batch
        return func(*args, **(kwargs or {}))


def is_linear(module: nn.Module) -> bool:
    """True also for GPT-2's Conv1D, and for the layers of adapters and quantised models."""
    return hasattr(module, "in_features") or hasattr(module, "nf")


def iterate_submodules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield prefix + name, child
        if not is_linear(child):
            yield from iterate_submodules(child, f"{prefix}{name}.")


class BlockTracer:
    def __init__(
        self, layer: int, block: nn.Module, run: Callable[[], Any], hidden: Tensor, eps: float
    ) -> None:
        self.layer, self.block, self.run, self.modules = layer, block, run, dict(iterate_submodules(block))
        self.input, self.tolerance = hidden.flatten(0, -2).float().clone(), max(1e-4, 12 * eps)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(2, *self.input.shape, generator=generator).to(hidden.device)
        self.noise = noise * self.input.square().mean().sqrt().clamp(min=1)

    def trace(self, replacements: Mapping[str, Tensor]) -> list[Event]:
        """Run the block with some outputs replaced. The last event is the block's own output."""
        events: list[Event] = []

        def record(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.ndim > 1]
            arguments = tuple(t.flatten(0, -2).float().clone() for t in tensors if not t.is_complex())
            events.extend(Event(name, "input", t) for t in arguments[:1])
            output = forward(*args, **kwargs)
            tensor = get_first_tensor(output)
            if name in replacements:
                tensor = replacements[name].to(tensor, copy=True).view_as(tensor)
                output = replace_first_tensor(output, tensor)
            events.append(Event(name, "output", tensor.flatten(0, -2).float().clone(), arguments))
            return output

        with ExitStack() as stack:
            for name, module in self.modules.items():
                stack.enter_context(wrap_forward(module, partial(record, name)))
            output = get_first_tensor(self.run())
        return [*events, Event("", "output", output.flatten(0, -2).float())]

    def is_close(self, first: Tensor, second: Tensor) -> bool:
        return first.shape == second.shape and bool((first - second).norm() <= self.tolerance * second.norm())

    def analyse(self) -> BlockStructure:
        with AttentionDetector() as detector:
            events = self.trace({})
        taps = {
            (e.module, e.side): Tap(self.layer, order, e.module, e.side, e.tensor.shape[-1])
            for order, e in enumerate(events[:-1])
        }
        outputs = {e.module: e.tensor for e in events if e.side == "output"}
        children = [name for name in outputs if name and "." not in name]
        children = [name for name in children if any(p.ndim > 1 for p in self.modules[name].parameters())]
        # An MLP is one child, or two linear children of the block itself.
        is_inline = len(children) > 2 and is_linear(self.modules[children[1]])
        spans = [(name, name) for name in children[:2]]
        spans[1:] = [(children[1], children[2])] if is_inline else spans[1:]
        mixer, mlp = [*(self.find_sublayer(events, *span) for span in spans), None, None][:2]
        if detector.head_count and mixer and mixer.projection:
            heads, query_width = taps[mixer.projection, "input"], detector.head_count * detector.query_size
            for side, width in (("query", query_width), ("key", query_width), ("value", heads.width)):
                taps[mixer.entry, side] = Tap(self.layer, heads.order - 1, mixer.entry, side, width)
        total = sum((s.multiplier * outputs[s.output] for s in (mixer, mlp) if s), self.input)
        return BlockStructure(
            self.block,
            self.input.shape[-1],
            taps,
            attention=mixer if detector.head_count else None,
            mlp=mlp,
            head_count=detector.head_count,
            is_additive=self.is_close(total, outputs[""]),
        )

    def find_sublayer(self, events: list[Event], entry: str, last: str) -> Sublayer | None:
        outputs = [e for e in events[:-1] if e.side == "output" and e.tensor.shape == self.input.shape]
        linears = [e.module for e in outputs if e.module.partition(".")[0] == last]
        linears = [name for name in linears if is_linear(self.modules[name])]
        projection = linears[-1] if linears and self.is_output_projection(linears[-1], last) else None
        if not any(e.module == last for e in outputs):
            return None
        chain = [projection or last]
        while True:
            first = self.trace({chain[-1]: self.noise[0]})
            if not (norm := self.find_consumer(first, self.noise[0])):
                break
            chain.append(norm)
        if (multiplier := self.measure_multiplier(chain[-1], first)) is None:
            return None
        start = next(i for i, e in enumerate(events) if e.module == entry)
        norms = [e for e in events[:start] if e.side == "output" and e.module and "." not in e.module]
        norms = [e for e in norms if "Norm" in type(self.modules[e.module]).__name__]
        has_norm = bool(norms) and self.is_close(norms[-1].tensor, events[start].tensor)
        input_norm = norms[-1].module if has_norm else None
        return Sublayer(entry, input_norm, projection, tuple(chain[1:]), chain[-1], multiplier)

    def is_output_projection(self, linear: str, parent: str) -> bool:
        """Whether `parent` returns the output of `linear`, at most plus a residual that it was given."""
        [*_, event] = (e for e in self.trace({linear: self.noise[0]}) if e.module == parent)
        residuals = [
            torch.zeros_like(self.input),
            *(t for t in event.arguments if t.shape == self.input.shape),
        ]
        return any(self.is_close(event.tensor, self.noise[0] + residual) for residual in residuals)

    def find_consumer(self, events: list[Event], tensor: Tensor) -> str | None:
        """The module that takes `tensor` itself and changes it: a post-norm."""
        for event in events:
            takes_tensor = event.arguments and self.is_close(event.arguments[0], tensor)
            if (
                takes_tensor
                and event.tensor.shape == tensor.shape
                and not self.is_close(event.tensor, tensor)
            ):
                return event.module
        return None

    def measure_multiplier(self, module: str, first: list[Event]) -> float | None:
        """The factor by which the output of `module` enters the next value of the stream."""
        second, change = self.trace({module: self.noise[1]}), self.noise[1] - self.noise[0]
        start = next(i for i, e in enumerate(first) if (e.module, e.side) == (module, "output"))
        for before, after in zip(first[start:], second[start:], strict=False):
            if before.tensor.shape != change.shape or self.is_close(before.tensor, self.noise[0]):
                continue
            if (difference := after.tensor - before.tensor).any():
                factor = float((difference * change).sum() / change.square().sum())
                factor = 1.0 if abs(factor - 1) < self.tolerance else factor
                return factor if self.is_close(difference, factor * change) else None
        return None


def find_structure(runner: Runner) -> list[BlockStructure]:
    """Costs about seven passes over three tokens."""
    structures = []

    def analyse_block(layer: int, forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return forward(hidden.clone(), *args, **kwargs)

        structures.append(BlockTracer(layer, runner.blocks[layer], run, hidden, runner.eps).analyse())
        return run()

    runner.run_blocks(runner.get_inputs(PROBE_IDS), {}, analyse_block)
    return structures
