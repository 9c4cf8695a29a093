"""The tensors that can be read and edited. To add one, subclass HookPoint and implement `locate`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from studylib.models.runner import Tap
from studylib.models.structure import BlockStructure, Sublayer


class MissingHookPoint(Exception):
    """Raised by `locate` with what the block lacks."""


@dataclass(frozen=True, order=True)
class Location:
    """A hook point's value is `scale` times the columns `start` to `stop` of a tap, after any `transform`.

    `sublayer` is set if the tap is that sublayer's output, or the input of its projection. The direct path to
    the logits is then known.
    """

    tap: Tap
    start: int = 0
    stop: int | None = None
    scale: float = field(default=1.0, compare=False)
    sublayer: Sublayer | None = field(default=None, compare=False)
    transform: Callable[[Tensor], Tensor] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", self.tap.width if self.stop is None else self.stop)

    @property
    def width(self) -> int:
        return (self.stop or 0) - self.start

    def read(self, tensor: Tensor, index: Tensor) -> Tensor:
        """The float32 values, [len(index), width], in the rows `index` of the tap's `tensor`."""
        values = tensor[:, self.start : self.stop].index_select(0, index.to(tensor.device))
        values = values.to(index.device, torch.float32)
        values = self.transform(values) if self.transform else values
        return values if self.scale == 1 else values * self.scale

    def split(self, count: int, index: int, unit: str) -> "Location":
        """Part `index` of `count` equal parts."""
        if index >= count:
            raise MissingHookPoint(f"has {unit}s 0 to {count - 1}")
        size = self.width // count
        return replace(self, start=index * size, stop=(index + 1) * size)


@dataclass(frozen=True, repr=False)
class HookPoint(ABC):
    layer: int

    is_in_stream: ClassVar[bool] = False  # whether its coordinates are those of the residual stream

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            value = value.item() if getattr(value, "ndim", None) == 0 else value
            is_index = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
            if name in ("layer", "index") and not is_index:
                raise ValueError(f"Unknown {name} {value!r} in {self}: use an integer, counted from 0.")
            object.__setattr__(self, name, value)

    @abstractmethod
    def locate(self, block: BlockStructure) -> Location:
        """Raises MissingHookPoint if the block has no such tensor."""

    def get_control_point(self) -> "HookPoint":
        """Where the matched controls of an edit here act."""
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(repr(getattr(self, f.name)) for f in fields(self))})"


def _get_sublayer(block: BlockStructure, kind: str) -> Sublayer:
    if (sublayer := getattr(block, kind)) is None:
        name = "softmax attention" if kind == "attention" else "MLP"
        raise MissingHookPoint(f"has no {name} whose output is added to the residual stream")
    return sublayer


def _locate_output(block: BlockStructure, kind: str) -> Location:
    sublayer = _get_sublayer(block, kind)
    return Location(block.taps[sublayer.output, "output"], scale=sublayer.multiplier, sublayer=sublayer)


def _locate_projection_input(block: BlockStructure, kind: str) -> Location:
    if (sublayer := _get_sublayer(block, kind)).projection is None:
        raise MissingHookPoint("has no single output projection there, as in a mixture of experts")
    return Location(block.taps[sublayer.projection, "input"], sublayer=sublayer)


class Residual(HookPoint):
    """The output of block `layer`. A plain integer stands for it."""

    is_in_stream = True

    def locate(self, block: BlockStructure) -> Location:
        return Location(Tap(self.layer, width=block.width))

    def __repr__(self) -> str:
        return f"layer {self.layer}"


class Attention(HookPoint):
    """What attention adds to the residual stream, after any norm or multiplier of its own."""

    is_in_stream = True

    def locate(self, block: BlockStructure) -> Location:
        return _locate_output(block, "attention")


class MLP(HookPoint):
    """What the MLP adds to the residual stream, after any norm or multiplier of its own."""

    is_in_stream = True

    def locate(self, block: BlockStructure) -> Location:
        return _locate_output(block, "mlp")


class AttentionHidden(HookPoint):
    """All heads' outputs side by side, before the output projection: TransformerLens's hook_z."""

    def locate(self, block: BlockStructure) -> Location:
        return _locate_projection_input(block, "attention")


class MLPHidden(HookPoint):
    """The input of the MLP's output projection."""

    def locate(self, block: BlockStructure) -> Location:
        return _locate_projection_input(block, "mlp")


@dataclass(frozen=True, repr=False)
class Head(HookPoint):
    """One query head's output, before the output projection."""

    index: int

    def locate(self, block: BlockStructure) -> Location:
        return _locate_projection_input(block, "attention").split(block.head_count, self.index, "head")


@dataclass(frozen=True, repr=False)
class Neuron(HookPoint):
    """One unit of MLPHidden."""

    index: int

    def locate(self, block: BlockStructure) -> Location:
        hidden = _locate_projection_input(block, "mlp")
        return hidden.split(hidden.width, self.index, "neuron")

    def get_control_point(self) -> HookPoint:
        """A single unit has only two directions, and one of them is the edit's own."""
        return MLPHidden(self.layer)


@dataclass(frozen=True, repr=False)
class HeadInput(HookPoint):
    """A tensor that one query head attends with, after any rotary embedding."""

    index: int

    def locate(self, block: BlockStructure) -> Location:
        side = type(self).__name__.lower()
        attention = _get_sublayer(block, "attention")
        if (tap := block.taps.get((attention.entry, side))) is None:
            raise MissingHookPoint("has no single output projection after its heads")
        return Location(tap).split(block.head_count, self.index, "head")


class Query(HeadInput):
    """One head's query."""


class Key(HeadInput):
    """One head's key. With grouped queries, the other heads of its group keep theirs."""


class Value(HeadInput):
    """One head's value. With grouped queries, the other heads of its group keep theirs."""


class MLPInput(HookPoint):
    """The MLP's input, after its norm."""

    def locate(self, block: BlockStructure) -> Location:
        return Location(block.taps[_get_sublayer(block, "mlp").entry, "input"])


class NormalizedMLPInput(HookPoint):
    """The MLP's input before the norm's gain and bias: TransformerLens's ln2.hook_normalized. Read-only."""

    def locate(self, block: BlockStructure) -> Location:
        if (name := _get_sublayer(block, "mlp").input_norm) is None:
            raise MissingHookPoint("has no norm before its MLP")
        norm, tap = block.block.get_submodule(name), block.taps[name, "input"]
        function: Any = nn.functional.layer_norm if isinstance(norm, nn.LayerNorm) else nn.functional.rms_norm
        eps = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", None)
        return Location(tap, transform=partial(function, normalized_shape=(tap.width,), eps=eps))


@dataclass(frozen=True, repr=False)
class ModuleOutput(HookPoint):
    """The output of a block's submodule, by `name`."""

    name: str

    def locate(self, block: BlockStructure) -> Location:
        if (tap := block.taps.get((self.name, "output"))) is None:
            raise MissingHookPoint(f"runs no module named {self.name!r}")
        return Location(tap)


type HookPoints = int | HookPoint | Iterable[int | HookPoint]


def is_single(points: HookPoints) -> bool:
    return not isinstance(points, Iterable) or isinstance(points, str) or getattr(points, "ndim", 1) == 0


def parse_hook_points(points: Any) -> list[HookPoint]:
    parsed = [
        p if isinstance(p, HookPoint) else Residual(p) for p in ([points] if is_single(points) else points)
    ]
    if not parsed:
        raise ValueError("There are no layers or hook points: the list is empty.")
    return parsed


def format_hook_points(points: list[HookPoint]) -> str:
    if all(isinstance(point, Residual) for point in points):
        return f"layer{'s' * (len(points) > 1)} {', '.join(str(point.layer) for point in points)}"
    return ", ".join(map(repr, points[:5])) + (f" and {len(points) - 5} more" if points[5:] else "")
