"""The one implementation of edits, shams and controls, for scoring, generation, external hooks and gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from studylib.engine.batch import PositionSpec
from studylib.engine.edit import Delta
from studylib.models.hook_points import Location
from studylib.models.runner import Tap, to_device

SHAM_PERIOD = 61  # a token takes the sham factors of its position, modulo this

type Read = Callable[[Location], Tensor]
"""The current float32 activations at a step's nodes."""


@dataclass(frozen=True, eq=False)
class BoundSite:
    location: Location
    source: Location
    control_location: Location
    spec: PositionSpec
    delta: Delta


@dataclass(frozen=True, eq=False)
class Step:
    """Adds `compute_delta(read)` at `location` and `nodes`. `sources` are the other locations that it reads."""

    location: Location
    nodes: np.ndarray
    compute_delta: Callable[[Read], Tensor]
    sources: tuple[Location, ...] = ()

    def apply(self, tensors: Mapping[Tap, Tensor], rows: np.ndarray, device: torch.device) -> Tensor:
        """Edit `rows` of the tap's tensor in place. Returns the intended and the realised norms, [2, rows]."""
        location, index = self.location, to_device(rows, device)
        tensor = tensors[location.tap][:, location.start : location.stop]
        before = tensor.index_select(0, index.to(tensor.device)).to(device, torch.float32)

        def read(source: Location) -> Tensor:
            is_before = source == location and source.scale == 1 and not source.transform
            return before if is_before else source.read(tensors[source.tap], index)

        delta = self.compute_delta(read).expand_as(before)
        after = torch.add(before, delta, alpha=1 / location.scale).to(tensor.dtype)
        tensor.index_copy_(0, index.to(tensor.device), after.to(tensor.device))
        realised = torch.linalg.vector_norm((after - before).detach(), dim=-1) * abs(location.scale)
        return torch.stack([torch.linalg.vector_norm(delta.detach(), dim=-1), realised])


class TokenLayout(Protocol):
    """How the tokens of a pass are numbered. `prompt_index` and `position` are by node."""

    device: torch.device
    prompt_index: np.ndarray
    position: np.ndarray

    def get_nodes(self, spec: PositionSpec) -> np.ndarray: ...

    def read_donors(self, site: BoundSite, nodes: np.ndarray) -> Tensor: ...


@dataclass(frozen=True)
class _SiteTokens:
    layout: TokenLayout
    site: BoundSite
    nodes: np.ndarray

    @property
    def donor(self) -> Tensor:
        return self.layout.read_donors(self.site, self.nodes)

    @cached_property
    def prompt_index(self) -> Tensor:
        return to_device(self.layout.prompt_index[self.nodes], self.layout.device)

    @cached_property
    def position(self) -> Tensor:
        return to_device(self.layout.position[self.nodes], self.layout.device)


def group_sites(sites: Iterable[BoundSite]) -> list[list[BoundSite]]:
    """In execution order, one group for each location. Locations that may overlap keep the written order."""
    groups = []
    by_tap = sorted(sites, key=lambda site: site.location.tap)
    for _, disjoint in groupby(by_tap, key=lambda site: (site.location.tap, site.location.width)):
        ordered = sorted(disjoint, key=lambda site: site.location)
        groups += [list(group) for _, group in groupby(ordered, key=lambda site: site.location)]
    return groups


def create_edit_step(sites: Sequence[BoundSite], layout: TokenLayout) -> Step:
    """Sites at one location act in turn, and their net change is measured."""
    location, parts = sites[0].location, [_SiteTokens(layout, s, layout.get_nodes(s.spec)) for s in sites]
    nodes = reduce(np.union1d, [part.nodes for part in parts])

    def compute_delta(read: Read) -> Tensor:
        if len(parts) == 1:
            return sites[0].delta(read(sites[0].source), parts[0])
        total = torch.zeros(len(nodes), location.width, device=layout.device)
        for part in parts:
            index = to_device(np.searchsorted(nodes, part.nodes), layout.device)
            x = read(part.site.source) + total if part.site.source == location else read(part.site.source)
            delta = part.site.delta(x.index_select(0, index), part)
            total.index_add_(0, index, delta.expand(len(index), location.width))
        return total

    return Step(location, nodes, compute_delta, tuple(site.source for site in sites))


def create_constant_step(location: Location, nodes: np.ndarray, delta: Tensor) -> Step:
    return Step(location, nodes, lambda _: delta)


def create_sham_step(
    location: Location, nodes: np.ndarray, layout: TokenLayout, seed: int, eps: float
) -> Step:
    """An edit of rounding size: it scales each element by a random 1 +- eps."""
    signs = _draw_signs(seed, location.width, layout.device)
    index = to_device(layout.position[nodes] % SHAM_PERIOD, layout.device)
    return Step(location, nodes, lambda read: read(location) * signs.index_select(0, index) * eps)


def create_control_step(
    location: Location, nodes: np.ndarray, directions: Tensor, get_norms: Callable[[], Tensor]
) -> Step:
    """Adds the edit's realised norm at each token, along unit `directions`: [width], or [nodes, width]."""
    return Step(location, nodes, lambda _: get_norms()[:, None] * directions)


@lru_cache(8)
def _draw_signs(seed: int, width: int, device: torch.device) -> Tensor:
    return to_device(np.random.default_rng(seed).choice(np.float32([-1, 1]), (SHAM_PERIOD, width)), device)


def create_hooks(
    steps: Iterable[tuple[Step, np.ndarray]], device: torch.device, report: Callable[[Step, Tensor], None]
) -> dict[Tap, Callable[[Tensor], Tensor]]:
    """Hooks that apply each step to its rows of a pass, and `report` its norms."""
    by_tap: dict[Tap, list[tuple[Step, np.ndarray]]] = {}
    for step, rows in steps:
        by_tap.setdefault(step.location.tap, []).append((step, rows))
    sources = {
        s.tap
        for items in by_tap.values()
        for step, _ in items
        for s in step.sources
        if s.tap != step.location.tap
    }
    tensors: dict[Tap, Tensor] = {}

    def create_hook(tap: Tap) -> Callable[[Tensor], Tensor]:
        def hook(x: Tensor) -> Tensor:
            tensors[tap] = x = x.clone()
            for step, rows in by_tap.get(tap, ()):
                report(step, step.apply(tensors, rows, device))
            return x if tap in sources else tensors.pop(tap)

        return hook

    return {tap: create_hook(tap) for tap in by_tap.keys() | sources}
