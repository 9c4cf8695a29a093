"""Sufficiency and necessity of a set of components, against random sets and under three kinds of ablation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from studylib.edits.vectors import mean_ablate, patch, zero_ablate
from studylib.engine.edit import Edit
from studylib.engine.plan import validate_control_count
from studylib.engine.subject import Prompts, Subject
from studylib.evidence.circuit import CircuitCheck, Knockouts
from studylib.evidence.gate import check_shares
from studylib.evidence.shares import compute_share
from studylib.methods.grid import Metrics, validate_metric
from studylib.models.hook_points import MLP, Attention, Head, HookPoint, parse_hook_points
from studylib.models.positions import Positions
from studylib.prompts.prompt import Prompt

ABLATIONS = ("mean", "resample", "zero")
type Selection = dict[HookPoint, Any]
"""The positions of each component: "all", or a tuple of indices for each prompt."""


def verify_circuit(
    subject: Subject,
    circuit: Iterable[HookPoint] | Mapping[HookPoint, Positions],
    prompts: Prompts,
    reference: Sequence[Prompt],
    *,
    metric: str = "margin",
    min_share: float = 0.5,
    controls: int = 20,
    ablations: Sequence[str] = ABLATIONS,
    metrics: Metrics = None,
) -> CircuitCheck:
    """Ablates `circuit`, and then every other component of the kinds that it has: Head, Attention or MLP.

    A mapping limits each component to positions. Means and resampled activations come from the `reference`
    prompts of each prompt's length. The first of `ablations` decides, against `controls` random sets with the
    circuit's kinds and positions. The cost is 2 * `controls` + 3 * len(`ablations`) passes.
    """
    check_shares(min_share=min_share)
    if not ablations or not set(ablations) <= set(ABLATIONS):
        raise ValueError(f"ablations must be a list of some of {ABLATIONS}, not {ablations!r}.")
    encoded, points = subject.encode(prompts), list(dict.fromkeys(parse_hook_points(circuit)))
    validate_metric(metric, metrics, encoded)
    components, rng = _list_components(subject, points), np.random.default_rng(subject.seed)

    def select(positions: Positions) -> list[set[int]]:
        return [set(row.tolist()) for row in subject.engine.select_positions(positions, encoded)]

    # For each of `points`, its positions inside the circuit and outside it.
    inside, outside, all_rows = [], [], select("all")
    for positions in (circuit[point] if isinstance(circuit, Mapping) else "all" for point in points):
        rows = select(positions)
        inside.append("all" if rows == all_rows else tuple(tuple(sorted(row)) for row in rows))
        outside.append(tuple(tuple(sorted(a - b)) for a, b in zip(all_rows, rows, strict=True)))
    everything = {point: "all" for group in components.values() for point in group}

    def create_pair(ablation: str, members: Sequence[HookPoint]) -> list[Edit]:
        complement = everything | dict(zip(members, outside, strict=True))
        return [
            _create_edit(f"{ablation}-ablate all but the circuit", ablate[ablation], complement),
            _create_edit(
                f"{ablation}-ablate the circuit", ablate[ablation], dict(zip(members, inside, strict=True))
            ),
        ]

    ablate: dict[str, Callable[..., Edit]] = {
        "mean": partial(mean_ablate, mean=reference),
        "zero": zero_ablate,
    }
    if "resample" in ablations:
        ablate["resample"] = partial(patch, donors=_draw_donors(subject, prompts, reference))
    edits = []
    for name in ablations:
        edits += [
            _create_edit(f"{name}-ablate everything", ablate[name], everything),
            *create_pair(name, points),
        ]
    for _ in range(validate_control_count(controls)):
        orders = {kind: iter(rng.permutation(len(group))) for kind, group in components.items()}
        edits += create_pair(ablations[0], [components[type(p)][next(orders[type(p)])] for p in points])
    effects = iter(subject.compare(edits, prompts, controls=0, metrics=metrics, direct=False))
    knockouts = {
        name: Knockouts(*(replace(next(effects), family_size=1) for _ in range(3))) for name in ablations
    }
    compute_share(0.0, knockouts[ablations[0]].everything.metrics[metric])  # raises if there is no total
    shifts = [effect.metrics[metric].shifts.tolist() for effect in effects]
    random_shifts = {"sufficiency": shifts[::2], "necessity": shifts[1::2]}
    return CircuitCheck(tuple(map(repr, points)), metric, min_share, knockouts, random_shifts)


def _list_components(subject: Subject, points: Sequence[HookPoint]) -> dict[type, list[HookPoint]]:
    """Every component of the model, for each kind among `points`."""
    for point in points:
        if not isinstance(point, Head | Attention | MLP):
            raise ValueError(f"A circuit's components must be Head, Attention or MLP, not {point}.")
        subject.engine.locate(point)
    kinds, blocks = set(map(type, points)), list(enumerate(subject.engine.model.get_structure()))
    if {Head, Attention} <= kinds:
        raise ValueError("A circuit cannot have both Head and Attention components. List each layer's heads.")
    components: dict[type, list[HookPoint]] = {
        Head: [Head(layer, index) for layer, block in blocks for index in range(block.head_count)],
        Attention: [Attention(layer) for layer, block in blocks if block.attention],
        MLP: [MLP(layer) for layer, block in blocks if block.mlp],
    }
    return {kind: group for kind, group in components.items() if kind in kinds}


def _create_edit(name: str, ablate: Callable[..., Edit], selection: Selection) -> Edit:
    groups = defaultdict(list)
    for point, positions in selection.items():
        groups[positions].append(point)
    return Edit(
        name, tuple(s for where, points in groups.items() for s in ablate(points, positions=where).sites)
    )


def _draw_donors(subject: Subject, prompts: Prompts, reference: Sequence[Prompt]) -> list[Prompt]:
    """For each prompt, a seeded draw from the other `reference` prompts of its length."""
    rng, by_length, donors = np.random.default_rng([subject.seed, 1]), defaultdict(list), []
    for tokens, prompt in zip(subject.encode(reference), reference, strict=True):
        by_length[len(tokens.ids)].append((tokens.key, prompt))  # a string must stay plain text
    for tokens in subject.encode(prompts):
        if not (candidates := [other for key, other in by_length[len(tokens.ids)] if key != tokens.key]):
            raise ValueError(
                f"Prompt {tokens.id!r} has {len(tokens.ids)} tokens, and reference has no other prompt of that length."
            )
        donors.append(candidates[rng.integers(len(candidates))])
    return donors
