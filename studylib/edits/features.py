"""Edits of a dictionary's features. Each adds the decoded change, so the reconstruction error stays."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from studylib.edits.dictionary import Dictionary
from studylib.edits.health import require_health
from studylib.edits.vectors import copy_finite, format_site
from studylib.engine.edit import Delta, Edit, EditedTokens, Site, SiteContext
from studylib.models.hook_points import HookPoint
from studylib.models.positions import Positions
from studylib.prompts.prompt import Prompt


@dataclass(frozen=True, eq=False, kw_only=True)
class Features(Site):
    """x + scale(x) (to - f(x)) d, summed over features. Without `to`, the donor's activations are used."""

    dictionary: Dictionary
    features: list[int]
    to: Tensor | None

    @property
    def source(self) -> HookPoint:
        return self.dictionary.source

    @property
    def is_complete(self) -> bool:
        """A clamp to a value other than zero may be a steering dose."""
        return self.to is None or not self.to.any()

    def bind(self, context: SiteContext) -> Delta:
        dictionary, device = self.dictionary, context.device
        dictionary.check_width(context.get_width(self.source))
        require_health(dictionary, context)
        # If features depend on each other, all are encoded, and the sites of a call share the encoder.
        key = "encoder", dictionary, tuple(self.features) if dictionary.is_separable else None
        if key not in context.cache:
            context.cache[key] = dictionary.create_encoder(key[2], device)
        index = torch.tensor(range(len(self.features)) if key[2] else self.features, device=device)
        encoder, directions = context.cache[key], dictionary.directions(self.features).to(device)
        values = None if self.to is None else self.to.to(device)

        def compute_delta(x: Tensor, tokens: EditedTokens) -> Tensor:
            target = encoder(tokens.donor).index_select(-1, index) if values is None else values
            return dictionary.compute_scale(x) * (target - encoder(x).index_select(-1, index)) @ directions

        return compute_delta

    def draw_control_directions(
        self, random: Tensor, context: SiteContext, rng: np.random.Generator
    ) -> Tensor:
        """As many other features that fire on these prompts, moved the same way; random where too few fire."""
        directions, count = random.clone(), len(random)
        if (key := ("activations", self.dictionary, self.positions)) not in context.cache:
            context.cache[key] = self.dictionary.encode(
                context.sample_activations([self.source], self)[0]
            ).cpu()
        activations = context.cache[key]
        firing = np.setdiff1d(activations.any(0).nonzero(), self.features)
        size = len(self.features)
        if len(firing) >= count * size or size == 1:
            groups = rng.permutation(firing)[: count * size].reshape(-1, size)
        else:
            groups = np.array(
                [
                    rng.choice(firing, size, replace=False)
                    for _ in range(count if len(firing) >= 2 * size else 0)
                ]
            )
        for i, group in enumerate(groups):
            is_raised = (
                rng.random() < 0.5 if self.to is None else (self.to - activations[:, self.features]).sum() > 0
            )
            directions[i] = self.dictionary.directions(group.tolist()).sum(0) * (1 if is_raised else -1)
        return directions


def _format_features(features: list[int]) -> str:
    if len(features) == 1:
        return f"feature {features[0]}"
    return f"features {', '.join(map(str, features[:4]))}" + (
        f" and {len(features) - 4} more" if features[4:] else ""
    )


def ablate(
    dictionary: Dictionary, features: int | Sequence[int], *, to: ArrayLike = 0, positions: Positions = "all"
) -> Edit:
    """Moves features to a value: one for all, or one for each."""
    indices, values = dictionary.features(features), copy_finite("The value `to`", to).flatten()
    if len(values) not in (1, len(indices)):
        raise ValueError(f"`to` has {len(values)} values for {len(indices)} features.")
    site = Features(
        point=dictionary.point, positions=positions, dictionary=dictionary, features=indices, to=values
    )
    target = "" if not values.any() else f" to {values[0]:.3g}" if len(values) == 1 else " to set values"
    return Edit(f"ablate {_format_features(indices)}{target} {format_site([site.point], positions)}", (site,))


def toggle(
    dictionary: Dictionary,
    features: int | Sequence[int],
    donors: Sequence[Prompt],
    *,
    positions: Positions = "last",
) -> Edit:
    """Gives features of prompt i the activations that they have in `donors[i]`."""
    indices = dictionary.features(features)
    site = Features(
        point=dictionary.point,
        positions=positions,
        donors=tuple(donors),
        dictionary=dictionary,
        features=indices,
        to=None,
    )
    return Edit(f"toggle {_format_features(indices)} {format_site([site.point], positions)}", (site,))


def uniform_controls(
    dictionary: Dictionary,
    count: int,
    *,
    to: ArrayLike = 0,
    exclude: Collection[int] = (),
    positions: Positions = "all",
    seed: int = 0,
) -> list[Edit]:
    """Ablations of features drawn uniformly. `to` may hold a value for every feature of the dictionary.

    Most such features never fire, and a control that changes nothing does not count toward a verdict.
    """
    pool = np.setdiff1d(np.arange(dictionary.size), list(exclude))
    if not 0 <= count <= len(pool):
        raise ValueError(f"Cannot draw {count} of {len(pool)} features.")
    values = torch.broadcast_to(copy_finite("The value `to`", to), (dictionary.size,))
    drawn = np.random.default_rng(seed).choice(pool, count, replace=False)
    return [ablate(dictionary, feature, to=values[feature], positions=positions) for feature in drawn]
