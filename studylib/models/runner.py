"""Runs the stock forward method of a replica, with access to the tensors inside it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from studylib.evidence.gate import InvalidIntervention

BLOCK_OUTPUT_ORDER = 10**6


@dataclass(frozen=True, order=True)
class Tap:
    """One tensor of block `layer`: a `side` of the submodule named `module`. Taps sort in execution order.

    `side` is "input" or "output", or inside attention "query", "key" or "value".
    """

    layer: int
    order: int = BLOCK_OUTPUT_ORDER
    module: str = ""
    side: str = "output"
    width: int = field(default=0, compare=False)


type TapHooks = Mapping[Tap, Callable[[Tensor], Tensor]]
"""For each tap, a function from its tensor, as [rows, width], to the tensor that replaces it."""
type BlockCaller = Callable[..., Any]
"""Calls a block, given its layer, its forward method, its input and the method's other arguments."""


class EarlyExit(Exception):
    """Every tensor that the pass is for has been computed."""


def call_block(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def get_first_tensor(output: Any) -> Tensor:
    """Some modules return their tensor first in a tuple."""
    return output if isinstance(output, Tensor) else output[0]


def replace_first_tensor(output: Any, tensor: Tensor) -> Any:
    return tensor if isinstance(output, Tensor) else type(output)([tensor, *output[1:]])


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for its queue."""
    tensor = torch.from_numpy(np.ascontiguousarray(array)) if isinstance(array, np.ndarray) else array
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace `module.forward` by `wrapper(forward, ...)`. Only for the modules of a replica."""
    forward = module.forward
    vars(module)["forward"] = partial(wrapper, forward)
    try:
        yield
    finally:
        vars(module)["forward"] = forward


def _call_hook(hook: Callable[[Tensor], Tensor], side: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if side == "input":
        leaves, structure = tree_flatten((args, kwargs))
        index = next(i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.ndim > 1)
        leaves[index] = hook(leaves[index].flatten(0, -2)).view_as(leaves[index])
        args, kwargs = tree_unflatten(leaves, structure)
        return forward(*args, **kwargs)
    output = forward(*args, **kwargs)
    tensor = get_first_tensor(output)
    return replace_first_tensor(output, hook(tensor.flatten(0, -2)).view_as(tensor))


def find_blocks(model: Any) -> list[nn.Module]:
    layer_count = model.config.get_text_config().num_hidden_layers
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    return list(next((modules for modules in lists if len(modules) == layer_count), ()))


class Runner:
    """`eps` is the relative rounding error of the replica's arithmetic.

    Each pass adds to `output_lengths` the length of the tuple that a block returns, if it returns one.
    """

    def __init__(
        self, replica: Any, device: torch.device, eps: float, output_lengths: dict[int, int]
    ) -> None:
        self.model, self.device, self.eps = replica, device, eps
        self.name, self.blocks = type(replica).__name__, find_blocks(replica)
        self._output_lengths = output_lengths

    @property
    def is_float32(self) -> bool:
        """Whether passes of different shapes agree. In half precision, each shape rounds differently."""
        return self.eps < 2e-4

    def get_inputs(self, ids: np.ndarray) -> dict[str, Tensor]:
        """The inputs for unpadded sequences, [sequences, tokens]."""
        tensor = to_device(ids.astype(np.int64), self.device)
        return {"input_ids": tensor, "attention_mask": torch.ones_like(tensor)}

    @contextmanager
    def attach(self, hooks: TapHooks, caller: BlockCaller = call_block) -> Iterator[list[int]]:
        """Apply `hooks`, and check that each block receives the one before's output. Yields the layers run."""
        layers_run: list[int] = []
        outputs: dict[int, Tensor] = {}

        def run_block(layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hidden, *rest = args or [kwargs.pop("hidden_states")]
            expected = outputs.pop(layer - 1, hidden)
            if hidden is not expected and not torch.equal(hidden, expected.to(hidden)):
                raise InvalidIntervention(
                    f"The edit was lost: block {layer} of {self.name} did not receive the output of block {layer - 1}."
                )
            output = caller(layer, forward, hidden, *rest, **kwargs)
            layers_run.append(layer)
            if not isinstance(output, Tensor):
                self._output_lengths[layer] = len(output)
            if (hook := hooks.get(Tap(layer))) is None:
                return output
            hidden = get_first_tensor(output)
            if hidden.ndim != 3:
                raise TypeError(
                    f"{self.name} has no single residual stream: its blocks return {tuple(hidden.shape)}."
                )
            outputs[layer] = hook(hidden.flatten(0, 1)).unflatten(0, (len(hidden), -1))
            return replace_first_tensor(output, outputs[layer])

        with ExitStack() as stack:
            for layer, block in enumerate(self.blocks):
                stack.enter_context(wrap_forward(block, partial(run_block, layer)))
            for tap, hook in hooks.items():
                if tap.module and tap.side in ("input", "output"):
                    module = self.blocks[tap.layer].get_submodule(tap.module)
                    stack.enter_context(wrap_forward(module, partial(_call_hook, hook, tap.side)))
            yield layers_run

    def run(
        self, inputs: dict[str, Tensor], rows: np.ndarray, hooks: TapHooks, caller: BlockCaller = call_block
    ) -> Tensor:
        """The float32 logits of `rows` of the flattened batch. The model applies its own head and soft cap."""

        def select_rows(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            return forward(hidden.flatten(0, -2)[None, to_device(rows, hidden.device)])

        head = self.model.get_output_embeddings()
        with self.attach(hooks, caller) as layers_run, wrap_forward(head, select_rows):
            logits = self.model(**inputs, use_cache=False).logits
        if layers_run != list(range(len(self.blocks))):
            raise InvalidIntervention(
                f"{self.name} ran blocks {layers_run}, not each of its {len(self.blocks)} once in order. "
                "If a forward method was replaced by a closure, restore it or subclass the module."
            )
        return logits[0].to(self.device, torch.float32)

    def run_blocks(
        self, inputs: dict[str, Tensor], hooks: TapHooks, caller: BlockCaller = call_block
    ) -> Tensor | None:
        """The last block's output, [rows, width]; None if a hook raised EarlyExit before it."""
        last, captured = Tap(len(self.blocks) - 1), []

        def capture(x: Tensor) -> Tensor:
            captured.append(hooks[last](x) if last in hooks else x)
            raise EarlyExit

        with suppress(EarlyExit):
            self.run(inputs, np.zeros(0, int), {**hooks, last: capture}, caller)
        return captured[0].to(self.device) if captured else None

    def compute_logits(self, states: Tensor) -> Tensor:
        """Apply the model's own final norm and head to outputs of the last block, [rows, width]."""

        def skip_block(layer: int, forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            length = self._output_lengths.get(layer)
            return (hidden, *[None] * (length - 1)) if length else hidden

        inputs = self.get_inputs(np.zeros((len(states), 1)))
        hooks = {Tap(len(self.blocks) - 1): lambda x: states.to(x.device, x.dtype)}
        return self.run(inputs, np.arange(len(states)), hooks, skip_block)
