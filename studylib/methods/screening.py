"""Screening: rank a whole dictionary by gradients, then measure the best features exactly."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from studylib.edits.dictionary import Dictionary
from studylib.edits.features import ablate
from studylib.engine.gradients import compute_mean_margin_gradient
from studylib.engine.subject import Subject
from studylib.evidence.screening import Estimate, Screening
from studylib.models.positions import Positions
from studylib.prompts.prompt import Prompt

MAX_ACTIVATIONS = 2**24


def estimate_effects(
    subject: Subject, dictionary: Dictionary, prompts: Sequence[Prompt], *, positions: Positions = "all"
) -> tuple[Estimate, ...]:
    """Every feature that fires, by the size of the mean over prompts of -sum_t s(x_t) f(x_t) d . dm/dx_t.

    That is the first-order change of the margin m under `ablate`. It costs one backward pass for each batch.
    """
    encoded = subject.encode(prompts)
    step = max(1, MAX_ACTIVATIONS // dictionary.size)

    def sum_shifts(gradients: Tensor, states: Tensor) -> Tensor:
        totals = states.new_zeros(2, dictionary.size)
        for x, gradient in zip(states.split(step), gradients[0].split(step), strict=True):
            activations = dictionary.encode(x)
            firing = activations.any(0).nonzero()[:, 0]
            projections = activations[:, firing].T @ (dictionary.compute_scale(x) * gradient)
            totals[0, firing] -= (projections * dictionary.directions(firing.tolist()).to(x)).sum(1)
            totals[1, firing] = 1
        return totals

    shifts, fired = compute_mean_margin_gradient(
        subject.engine, encoded, [dictionary.point], positions, sum_shifts, [dictionary.source]
    )
    order = torch.argsort(shifts.abs(), descending=True, stable=True)
    order = order[fired[order] > 0]
    return tuple(map(Estimate, order.tolist(), shifts[order].tolist()))


def screen(
    subject: Subject,
    dictionary: Dictionary,
    prompts: Sequence[Prompt],
    *,
    top: int = 20,
    held_out: Sequence[Prompt] | None = None,
    positions: Positions = "all",
    controls: int = 20,
) -> Screening:
    """Ablates each of the `top` features by estimate, on `held_out` if given and else on the same prompts.

    On the same prompts the features were picked for their effect, so the family counts every feature that fires.
    """
    if top < 1:
        raise ValueError(f"top must be at least 1, not {top}. For estimates alone, call estimate_effects.")
    if not (estimates := estimate_effects(subject, dictionary, prompts, positions=positions)):
        raise ValueError("No feature fires on these prompts at these positions, so there is none to screen.")
    features = [estimate.feature for estimate in estimates[:top]]
    edits = [ablate(dictionary, feature, positions=positions) for feature in features]
    effects = subject.compare(edits, prompts if held_out is None else held_out, controls=controls)
    if held_out is None:
        effects = [replace(effect, family_size=len(estimates)) for effect in effects]
    return Screening(estimates, dict(zip(features, effects, strict=True)))
