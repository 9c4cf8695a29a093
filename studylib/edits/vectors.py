"""Edits of activations themselves. Each takes one hook point, or several to be edited in the same pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from studylib.engine.edit import Delta, Edit, EditedTokens, Site, SiteContext
from studylib.models.hook_points import (
    HeadInput,
    HookPoint,
    HookPoints,
    format_hook_points,
    is_single,
    parse_hook_points,
)
from studylib.models.positions import Positions
from studylib.models.tokenization import TokenizedPrompt
from studylib.prompts.prompt import Prompt


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Site):
    """`vector` is [width], or [prompts, width]."""

    vector: Tensor

    @property
    def is_complete(self) -> bool:
        return False

    def get_groups(self, prompts: Sequence[TokenizedPrompt]) -> tuple[int, ...] | None:
        return tuple(range(len(prompts))) if self.vector.ndim == 2 else None

    def bind(self, context: SiteContext) -> Delta:
        if self.vector.ndim != 2:
            vector = _bind_vector("vector", self.vector, self, context)
            return lambda x, tokens: vector
        if self.vector.shape != (shape := (len(context.prompts), context.get_width(self.point))):
            raise ValueError(
                f"The vector has shape {tuple(self.vector.shape)}, but {self.point} has width {shape[1]}. "
                f"One vector for each prompt would have shape {shape}."
            )
        vectors = self.vector.to(context.device)
        return lambda x, tokens: vectors.index_select(0, tokens.prompt_index)


@dataclass(frozen=True, eq=False, kw_only=True)
class Replace(Site):
    """Moves activations to the donor's, to `value`, or else to zero; only along the unit `direction`, if given."""

    value: Tensor | None = None
    direction: Tensor | None = None

    def bind_target(self, context: SiteContext) -> Delta:
        if self.donors is not None:
            return lambda x, tokens: tokens.donor
        zero = torch.zeros(context.get_width(self.point))
        value = _bind_vector("mean", zero if self.value is None else self.value, self, context)
        return lambda x, tokens: value

    def bind(self, context: SiteContext) -> Delta:
        get_target = self.bind_target(context)
        if self.direction is None:
            return lambda x, tokens: get_target(x, tokens) - x
        unit = _bind_vector("direction", self.direction, self, context)
        return lambda x, tokens: torch.outer((get_target(x, tokens) - x) @ unit, unit)


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplaceByMean(Replace):
    """The mean over the `references` of a prompt's length, at each position; at a negative index, over all."""

    references: tuple[Prompt, ...]

    @property
    def covers_new_tokens(self) -> bool:
        return False

    @property
    def counts_from_end(self) -> bool:
        index = (
            self.positions[0]
            if isinstance(self.positions, tuple) and len(self.positions) == 1
            else self.positions
        )
        return index == "last" or (isinstance(index, int) and index < 0)

    def get_groups(self, prompts: Sequence[TokenizedPrompt]) -> tuple[int, ...] | None:
        return None if self.counts_from_end else tuple(len(tokens.ids) for tokens in prompts)

    def bind_target(self, context: SiteContext) -> Delta:
        positions = self.positions if self.counts_from_end else slice(None)
        means = context.get_mean_activations(self.point, self.references, positions)
        if self.counts_from_end:
            value = sum(count * mean for count, mean in means.values()) / len(self.references)
            return lambda x, tokens: value  # type: ignore[return-value]
        if prompt := next((t for t in context.prompts if len(t.ids) not in means), None):
            raise ValueError(
                f"Prompt {prompt.id!r} has {len(prompt.ids)} tokens, but the reference prompts have {sorted(means)}. "
                'A mean by position needs references of each prompt\'s length; or use positions="last".'
            )
        starts = dict(zip(means, np.cumsum([0, *means]).tolist(), strict=False))
        offsets = torch.tensor([starts[len(tokens.ids)] for tokens in context.prompts], device=context.device)
        table = torch.cat([mean for _, mean in means.values()])

        def get_target(x: Tensor, tokens: EditedTokens) -> Tensor:
            return table.index_select(0, offsets.index_select(0, tokens.prompt_index) + tokens.position)

        return get_target


def _bind_vector(name: str, vector: Tensor, site: Site, context: SiteContext) -> Tensor:
    if vector.shape != (width := context.get_width(site.point),):
        raise ValueError(
            f"The {name} has shape {tuple(vector.shape)}, but the states at {site.point} have width {width}."
        )
    return vector.to(context.device)


def copy_finite(name: str, values: Any) -> Tensor:
    if isinstance(values, list | tuple) and values and all(isinstance(row, Tensor) for row in values):
        values = torch.stack(list(values))
    tensor = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity.")
    return tensor


def format_site(points: list[HookPoint], positions: Positions) -> str:
    tokens = (
        f"{positions} position{'s' * (positions == 'all')}"
        if isinstance(positions, str)
        else "chosen positions"
    )
    return f"at {format_hook_points(points)}, {tokens}"


def _normalize(direction: ArrayLike) -> Tensor:
    vector = torch.atleast_1d(copy_finite("The direction", direction).squeeze())
    if not vector.any():
        raise ValueError("The direction is zero.")
    return (vector.double() / vector.double().norm()).float()


def _create_edit(verb: str, cls: type[Site], points: HookPoints, positions: Positions, **fields: Any) -> Edit:
    parsed = parse_hook_points(points)
    if (repeated := Counter(parsed).most_common(1)[0])[1] > 1:
        raise ValueError(f"A hook point is listed twice: {repeated[0]}.")
    if fields.get("direction") is not None:
        fields["direction"] = _normalize(fields["direction"])
    sites = tuple(cls(point=point, positions=positions, **fields) for point in parsed)
    return Edit(f"{verb} {format_site(parsed, positions)}", sites)


def _copy_prompts(name: str, prompts: Sequence[Prompt]) -> tuple[Prompt, ...]:
    if isinstance(prompts, Prompt | str):
        raise TypeError(f"{name} must be a list of prompts, not a single prompt.")
    return tuple(prompts)


def steer(layer: HookPoints, vector: ArrayLike, *, positions: Positions = "all") -> Edit:
    """Adds a vector, or with [prompts, width] one for each prompt. Layer `l` is the output of block `l`."""
    added = copy_finite("The steering vector", vector)
    added = added if added.ndim == 2 and len(added) > 1 else torch.atleast_1d(added.squeeze())
    verb = f"steer {'each prompt by mean' if added.ndim == 2 else 'by'} norm {added.norm(dim=-1).mean():.3g}"
    return _create_edit(verb, Add, layer, positions, vector=added)


def patch(
    layer: HookPoints,
    donors: Sequence[Prompt],
    *,
    positions: Positions = "last",
    direction: ArrayLike | None = None,
    donor_positions: Positions | None = None,
) -> Edit:
    """Takes the activations, or their part along `direction`, from `donors[i]` for prompt i.

    The donors are read at `positions` too, unless `donor_positions` is given.
    """
    verb = "patch" if direction is None else "patch one direction"
    fields = {
        "donors": _copy_prompts("donors", donors),
        "donor_positions": donor_positions,
        "direction": direction,
    }
    return _create_edit(verb, Replace, layer, positions, **fields)


def path_patch(
    senders: HookPoints,
    receivers: str | HeadInput | Sequence[HeadInput],
    donors: Sequence[Prompt],
    *,
    positions: Positions = "all",
) -> Edit:
    """Patches only the direct path from `senders` to "logits", or to a Query, Key or Value of later heads.

    What the patched senders add to the residual stream reaches the receivers' input, and no head or MLP
    in between. Everything after the receivers is computed again.
    """
    edit = patch(senders, donors, positions=positions)
    targets: list[Any] = (
        [receivers] if isinstance(receivers, str | HookPoint | int) else list(dict.fromkeys(receivers))
    )
    last_layer = max(site.point.layer for site in edit.sites)
    for target in [] if targets == ["logits"] else targets or [receivers]:
        if not isinstance(target, HeadInput):
            raise ValueError(
                f'receivers must be "logits", or Query, Key or Value hook points, not {target!r}.'
            )
        if target.layer <= last_layer:
            raise ValueError(
                f"The receiver {target} is not after every sender: one is in block {last_layer}."
            )
    names = "the logits" if targets == ["logits"] else format_hook_points(targets)
    return Edit(f"path {edit.name}, to {names}", edit.sites, tuple(targets))


def project_out(layer: HookPoints, direction: ArrayLike, *, positions: Positions = "all") -> Edit:
    """Removes the activations' part along `direction`."""
    return _create_edit("project out a direction", Replace, layer, positions, direction=_normalize(direction))


def zero_ablate(points: HookPoints, *, positions: Positions = "all") -> Edit:
    """Sets the activations to zero."""
    return _create_edit("zero-ablate", Replace, points, positions)


def mean_ablate(
    layer: HookPoints,
    mean: ArrayLike | Sequence[Prompt],
    *,
    positions: Positions = "all",
    direction: ArrayLike | None = None,
) -> Edit:
    """Replaces the activations, or their part along `direction`, by a mean.

    `mean` is a vector, [states, width] to average, or reference prompts. A prompt takes the mean of the
    references of its own length, position by position. At "last" or a negative index, it takes that of all.
    """
    verb = "mean-ablate" if direction is None else "mean-ablate one direction"
    if isinstance(mean, Prompt | str) or (
        isinstance(mean, Sequence) and (not mean or isinstance(mean[0], Prompt | str))
    ):
        references = _copy_prompts("The reference", mean)  # type: ignore[arg-type]
        return _create_edit(verb, ReplaceByMean, layer, positions, references=references, direction=direction)
    value = torch.atleast_1d(copy_finite("The mean", mean))
    if value.ndim == 2 and not is_single(layer) and len(value) == len(layer := parse_hook_points(layer)) > 1:
        raise ValueError(
            f"The mean has shape {tuple(value.shape)}: its rows may be states to average, or one for each hook point. "
            "Pass reference prompts, or add one mean_ablate for each hook point."
        )
    return _create_edit(
        verb,
        Replace,
        layer,
        positions,
        value=value.mean(0) if value.ndim == 2 else value,
        direction=direction,
    )
