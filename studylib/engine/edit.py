"""The interface between edits and the engine. To add an edit, subclass Site and implement `bind`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from studylib.models.hook_points import HookPoint
from studylib.models.positions import Positions, freeze_positions
from studylib.models.tokenization import TokenizedPrompt
from studylib.prompts.prompt import Prompt


class EditedTokens(Protocol):
    """For each row of the activations that a Delta receives, on their device."""

    @property
    def donor(self) -> Tensor:
        """The clean activations of the row's donor, [tokens, width]."""

    @property
    def prompt_index(self) -> Tensor: ...

    @property
    def position(self) -> Tensor: ...


type Delta = Callable[[Tensor, EditedTokens], Tensor]
"""From float32 activations, [tokens, width], to the change to add. It must not copy to or from the host."""


class SiteContext(Protocol):
    """The model and prompts to which a site is bound. `cache` is shared by all sites of one call."""

    prompts: list[TokenizedPrompt]
    device: torch.device
    model: Any
    cache: dict[Any, Any]

    def get_width(self, point: HookPoint) -> int: ...

    def sample_activations(self, points: Sequence[HookPoint], site: "Site | None" = None) -> list[Tensor]:
        """For each point, [tokens, width] from a few prompts: at the positions of `site`, or at all text."""

    def get_mean_activations(
        self, point: HookPoint, references: Sequence[Prompt], positions: Positions
    ) -> dict[int, tuple[int, Tensor]]:
        """By prompt length: the number of `references`, and their mean at `positions`, [tokens, width]."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Site(ABC):
    """A change to the hook point `point`, at `positions`."""

    point: HookPoint
    positions: Positions
    donors: tuple[Prompt, ...] | None = None
    donor_positions: Positions | None = None  # if they differ from `positions`

    def __post_init__(self) -> None:
        for name in ("positions", "donor_positions"):
            if name == "positions" or self.donor_positions is not None:
                object.__setattr__(self, name, freeze_positions(getattr(self, name)))

    @abstractmethod
    def bind(self, context: SiteContext) -> Delta:
        """Validate the site against the model, and move its constants to `context.device`."""

    @property
    def is_complete(self) -> bool:
        """False if a larger dose of the same edit exists."""
        return True

    @property
    def source(self) -> HookPoint:
        """The hook point whose activations the Delta receives."""
        return self.point

    @property
    def covers_new_tokens(self) -> bool:
        """Whether the Delta is defined after the prompt: on a choice's tokens, or on generated ones."""
        return self.donors is None

    def get_groups(self, prompts: Sequence[TokenizedPrompt]) -> tuple[int, ...] | None:
        """A number for each prompt, if equal activations can get different changes in different prompts."""
        return None

    def draw_control_directions(
        self, random: Tensor, context: SiteContext, rng: np.random.Generator
    ) -> Tensor:
        """One for each row of `random`. The engine scales them to the edit's own norm at each token."""
        return random


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """Sites that are applied in one pass. `a + b` applies both.

    With `receivers`, the sites' change reaches only those, by the direct path: "logits", or inputs of heads.
    """

    name: str
    sites: tuple[Site, ...]
    receivers: tuple[HookPoint | str, ...] = ()

    def __add__(self, other: "Edit") -> "Edit":
        if not isinstance(other, Edit):
            return NotImplemented
        if not (self.sites and other.sites):
            raise TypeError("An external edit cannot be added to another. Apply both in its context.")
        if set(self.receivers) != set(other.receivers):
            raise TypeError("A path patch can be added only to a path patch with the same receivers.")
        return Edit(f"{self.name} + {other.name}", self.sites + other.sites, self.receivers)

    @property
    def is_complete(self) -> bool:
        """Whether it is a patch, ablation or projection, which has no larger dose."""
        return bool(self.sites) and all(site.is_complete for site in self.sites)

    def with_positions(self, positions: Positions) -> "Edit":
        return replace(self, sites=tuple(replace(site, positions=positions) for site in self.sites))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExternalEdit(Edit):
    """It has no sites: they are found by observing the residual stream."""

    make_context: Callable[..., AbstractContextManager[Any]]
    is_batched: bool


def external(
    make_context: Callable[..., AbstractContextManager[Any]], *, name: str = "external hooks"
) -> Edit:
    """The user's own hooks: the model is edited while the context is open.

    `make_context(indices)` gets the index of each row's prompt, and the model a batch of unpadded sequences
    of equal length. If `make_context` takes no argument, the model gets one sequence at a time.
    """
    if not callable(make_context) or isinstance(make_context, AbstractContextManager):
        raise TypeError(
            "external takes a function that returns a context manager, as it needs one for each pass: "
            "external(lambda indices: my_hooks(model, indices))."
        )
    try:
        inspect.signature(make_context).bind()
    except TypeError:
        return ExternalEdit(name, (), make_context=make_context, is_batched=True)
    return ExternalEdit(name, (), make_context=make_context, is_batched=False)
