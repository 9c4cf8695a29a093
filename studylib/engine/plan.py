"""Binds edits to a model and prompts. Everything is validated here, before any long work starts."""

import zlib
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from studylib.engine.batch import PositionSpec
from studylib.engine.edit import Edit, ExternalEdit, Site
from studylib.engine.engine import Engine, check_count
from studylib.engine.steps import BoundSite, group_sites
from studylib.models.hook_points import HookPoint, Location
from studylib.models.positions import Positions
from studylib.models.runner import Tap, to_device
from studylib.models.tokenization import TokenizedPrompt
from studylib.prompts.prompt import Prompt

SAMPLE_TOKENS = 512
MAX_EDITS, MAX_CONTROLS, MAX_MEASUREMENTS = 100_000, 10_000, 200_000_000


def validate_control_count(controls: Any) -> int:
    if (
        isinstance(controls, bool)
        or not isinstance(controls, int | np.integer)
        or not 0 <= controls <= MAX_CONTROLS
    ):
        raise ValueError(f"controls must be a count of 0 or more, up to {MAX_CONTROLS:,}, not {controls!r}.")
    return int(controls)


def check_job_size(edit_count: int, control_count: int, prompt_count: int) -> None:
    if edit_count > MAX_EDITS or edit_count * (1 + control_count) * prompt_count > MAX_MEASUREMENTS:
        raise ValueError(
            f"{edit_count:,} edits with {control_count:,} controls on {prompt_count:,} prompts exceed the limits of "
            f"{MAX_EDITS:,} edits and {MAX_MEASUREMENTS:,} measurements in one call. Split the job."
        )


class Plan:
    """`groups[edit]` has the edit's bound sites, one list for each location. It is the sites' SiteContext."""

    def __init__(
        self, engine: Engine, edits: Sequence[Edit], prompts: list[TokenizedPrompt], seed: int
    ) -> None:
        for edit in edits:
            if not isinstance(edit, Edit):
                raise TypeError(f"{edit!r} is not an edit. Make one with ablate, steer, patch or external.")
        self.engine, self.model, self.prompts, self.seed = engine, engine.model, prompts, seed
        self.device = engine.model.device
        self.cache: dict[Any, Any] = {}
        self._specs: dict[object, PositionSpec] = {}
        self._all_sites = [site for edit in edits for site in edit.sites]
        self.sites = {site: self._bind(site) for site in self._all_sites}
        self.groups = {edit: group_sites(self.sites[site] for site in edit.sites) for edit in edits}
        self.receivers = {edit: self._locate_receivers(edit) for edit in edits}
        self.taps = {
            location.tap for site in self.sites.values() for location in (site.location, site.source)
        }
        self.taps |= {location.tap for locations in self.receivers.values() for location in locations or ()}
        if external := [edit for edit in edits if isinstance(edit, ExternalEdit)]:
            self.taps |= {Tap(layer) for layer in range(self.model.layer_count)}
        # Hooks may treat a common prefix differently in each prompt: by its index, or by counting from its end.
        if any(edit.is_batched or not prompts[0].choices for edit in external):
            self._specs["external"] = PositionSpec([np.array([0])] * len(prompts), groups=range(len(prompts)))

    @property
    def specs(self) -> list[PositionSpec]:
        return list(self._specs.values())

    def has_direct_path(self, edit: Edit) -> bool:
        """Whether all that the edit changes is added to the stream, and stays there up to the last block."""
        locations = [group[0].location for group in self.groups[edit]]
        if not locations or any(location.tap.module and not location.sublayer for location in locations):
            return False
        return all(block.is_additive for block in self.model.get_structure()[locations[0].tap.layer :])

    def draw_control_directions(self, edit: Edit, count: int) -> list[Tensor]:
        """For each location, or each layer of an external edit, unit vectors [count, width] on the device.

        The draw depends on the seed and the edit's content. Hook points in the residual stream share a
        control's direction: an edit's changes can add up there, and independent directions would be weaker.
        """
        content = [_summarise(site) for site in edit.sites] or edit.name
        rng = np.random.default_rng([self.seed, zlib.crc32(repr((content, edit.receivers)).encode())])
        stream = torch.from_numpy(rng.standard_normal((count, self.model.width), np.float32))
        directions = [] if edit.sites else [stream] * self.model.layer_count
        sites = {self.sites[site]: site for site in edit.sites}
        for bound, *others in self.groups[edit]:
            site, shape = sites[bound], (count, bound.control_location.width)
            random = (
                stream
                if site.point.is_in_stream
                else torch.from_numpy(rng.standard_normal(shape, np.float32))
            )
            directions.append(
                site.draw_control_directions(random, self, rng) if count and not others else random
            )
        return [to_device(torch.nn.functional.normalize(rows, dim=-1), self.device) for rows in directions]

    def get_width(self, point: HookPoint) -> int:
        return self.engine.locate(point).width

    def sample_activations(self, points: Sequence[HookPoint], site: Site | None = None) -> list[Tensor]:
        key = "sample", tuple(points), site and site.positions
        if key not in self.cache:
            positions = self.engine.select_positions(site.positions if site else "all", self.prompts)
            for tokens in self._sample if site is None else ():
                own = positions[tokens.index]
                positions[tokens.index] = own[np.array(tokens.ids)[own] != self.model.image_token]
            results = self.engine.read_activations(
                self._sample, list(map(self.engine.locate, points)), positions
            )
            self.cache[key] = [torch.cat(parts) for parts in zip(*(x for _, x in results), strict=True)]
        return self.cache[key]

    def get_mean_activations(
        self, point: HookPoint, references: Sequence[Prompt], positions: Positions
    ) -> dict[int, tuple[int, Tensor]]:
        encoded = self._encode(references)
        # One pass serves every site of the call.
        if (key := ("means", id(encoded), positions)) not in self.cache:
            taps = sorted({self.engine.locate(site.point).tap for site in self._all_sites})
            selected = self.engine.select_positions(positions, encoded)
            totals: dict[int, tuple[int, list[Any]]] = {}
            for tokens, values in self.engine.read_activations(encoded, list(map(Location, taps)), selected):
                count, sums = totals.get(len(tokens.ids), (0, [0] * len(taps)))
                totals[len(tokens.ids)] = count + 1, [a + b for a, b in zip(sums, values, strict=True)]
            self.cache[key] = taps, totals
        (taps, totals), location = self.cache[key], self.engine.locate(point)
        index, columns = taps.index(location.tap), slice(location.start, location.stop)
        return {
            n: (count, sums[index][:, columns] * (location.scale / count))
            for n, (count, sums) in totals.items()
        }

    @cached_property
    def _sample(self) -> list[TokenizedPrompt]:
        """A few prompts, chosen by their tokens so that the order of the list does not matter."""
        count = int(np.clip(SAMPLE_TOKENS // max(tokens.length for tokens in self.prompts), 2, 16))
        ordered = sorted(self.prompts, key=lambda tokens: tokens.key)
        return [ordered[i] for i in np.unique(np.linspace(0, len(ordered) - 1, count).astype(int))]

    def _encode(self, prompts: Sequence[Prompt]) -> list[TokenizedPrompt]:
        if (key := ("tokens", *map(id, prompts))) not in self.cache:
            self.cache[key] = self.engine.tokenizer.encode(prompts)
        return self.cache[key]

    def _bind(self, site: Site) -> BoundSite:
        points = site.point, site.source, site.point.get_control_point()
        location, source, control_location = map(self.engine.locate, points)
        if location.transform:
            raise ValueError(f"The hook point {site.point} can be read but not edited.")
        return BoundSite(location, source, control_location, self._get_spec(site), site.bind(self))

    def _get_spec(self, site: Site) -> PositionSpec:
        check_count("donors", site.donors, self.prompts)
        donors = None if site.donors is None else self._encode(site.donors)
        groups = site.get_groups(self.prompts)
        key = site.positions, site.donor_positions, id(donors), groups, site.covers_new_tokens
        if key in self._specs:
            return self._specs[key]
        positions = donor_positions = self.engine.select_positions(site.positions, self.prompts, sort=False)
        if donors is not None:
            try:
                selection = site.positions if site.donor_positions is None else site.donor_positions
                donor_positions = self.engine.select_positions(selection, donors, sort=False)
            except ValueError as error:
                raise ValueError(f"In the donors (see donor_positions): {error}") from None
        for tokens, own, theirs in zip(self.prompts, positions, donor_positions, strict=True):
            if len(own) != len(theirs):
                raise ValueError(
                    f"Prompt {tokens.id!r} and its donor do not line up: {len(own)} of its tokens are to be "
                    f'patched from {len(theirs)}. Use positions="last", or prompts of equal length.'
                )
        orders = [np.unique(own, return_index=True)[1] for own in positions] if donors else []
        donor_positions = [theirs[order] for theirs, order in zip(donor_positions, orders, strict=False)]
        positions = list(map(np.unique, positions))
        is_global = site.positions == "all"
        spec = PositionSpec(
            positions, donors, donor_positions, groups, is_global, is_global and site.covers_new_tokens
        )
        return self._specs.setdefault(key, spec)

    def _locate_receivers(self, edit: Edit) -> tuple[Location, ...] | None:
        if not edit.receivers:
            return None
        if not self.has_direct_path(edit):
            raise ValueError(
                f"{edit}: there is no direct path, because a sender is not added to the residual stream, or "
                f"a later block of {self.model.name} rescales the stream."
            )
        return tuple(self.engine.locate(point) for point in edit.receivers if isinstance(point, HookPoint))


def _summarise(value: Any) -> Any:
    """The content of a site, without the last bits of floats, which differ between processors."""
    if isinstance(value, Tensor) and value.ndim < 2:
        order = value.flatten().argsort(stable=True).tolist()
        return order[:2], order[-2:], float((4 * value.double().norm().log2()).round())
    if isinstance(value, Prompt):
        return value.text
    if isinstance(value, tuple | list | Tensor):
        return sorted(repr(_summarise(item)) for item in value)
    if is_dataclass(value):
        return type(value).__name__, [_summarise(getattr(value, field.name)) for field in fields(value)]
    return value if isinstance(value, str | int | slice) else None
