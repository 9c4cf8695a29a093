"""Patches the answer position of one wording with that of another, at each layer in turn."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from studylib.edits.vectors import patch
from studylib.engine.subject import Subject
from studylib.evidence.clusters import Cluster, find_choice
from studylib.evidence.effect import Effect
from studylib.evidence.sweep import Recovery, Sweep
from studylib.methods.audit import Pair, set_answer
from studylib.prompts.prompt import Prompt


def pairs_of(clusters: Iterable[Cluster], prompts: Sequence[Prompt]) -> list[Pair]:
    """A donor and a target of each cluster, both with its majority answer. `prompts` are the scored ones."""
    pairs = []
    for cluster in clusters:
        a, b = cluster.select_pair()
        donor, target = set_answer(cluster.choices[cluster.rows.index(a)], [prompts[a], prompts[b]])
        pairs.append((donor, target))
    return pairs


def unzip_pairs(pairs: Sequence[Pair]) -> tuple[list[Prompt], list[Prompt]]:
    """The donors, and the targets with their donors' answers."""
    if not pairs:
        raise ValueError("A transplant needs at least one pair of a donor and a target.")
    return [d for d, _ in pairs], [set_answer(d.choices[d.answer], [target])[0] for d, target in pairs]


def mirror_pairs(pairs: Sequence[Pair]) -> list[Pair]:
    """(first, second) and then (second, first) for each pair, with a unique id for each target."""
    mirrored = []
    for i, (first, second) in enumerate(pairs):
        if find_choice(answer := first.choices[first.answer], second.choices, second.text) == second.answer:
            raise ValueError(
                f"Pair {i} is not flipped: both answers are {answer!r}. "
                "Set each `answer` to the model's choice, as flipped_pairs does."
            )
        cluster = f"pair {i}" if first.cluster is None else first.cluster
        for side, donor, target in (("second", first, second), ("first", second, first)):
            name = f"pair {i}, {side}" + ("" if target.id is None else f": {target.id}")
            mirrored.append((donor, replace(target, id=name, cluster=cluster)))
    return mirrored


def drop_unflipped(effect: Effect, mirrored: Sequence[Pair]) -> Effect:
    """Keeps the records of the pairs for which the model answered both prompts as stated."""
    matches = [r.clean_choice == t.answer for r, (_, t) in zip(effect.records, mirrored, strict=True)]
    return replace(
        effect, records=tuple(r for i, r in enumerate(effect.records) if matches[i] & matches[i ^ 1])
    )


def fit_directions(subject: Subject, pairs: Sequence[Pair]) -> Tensor:
    """[layers, width]: the top right singular vector of donor minus target states at each layer."""
    if not pairs:
        raise ValueError("fit_directions needs at least one pair of a donor and a target.")
    donors, targets = (
        subject.last_states(side, [*range(subject.layers)]) for side in zip(*pairs, strict=True)
    )
    return torch.linalg.svd((donors - targets).transpose(0, 1), full_matrices=False).Vh[:, 0]


def transplant(
    subject: Subject, pairs: Sequence[Pair], *, directions: Tensor | None = None, controls: int = 20
) -> Recovery:
    """Gives each (donor, target) pair's target the donor's state along `directions[layer]`.

    Without `directions`, each pair uses its own difference d. That is a full swap, as x + d d'd / |d|^2
    is the donor's state, so it does not test rank. Directions fitted on other pairs do.
    """
    donors, targets = unzip_pairs(pairs)
    edits = [
        patch(layer, donors, direction=None if directions is None else directions[layer])
        for layer in range(subject.layers)
    ]
    return Recovery(tuple(subject.compare(edits, targets, controls=controls)))


def sweep(subject: Subject, pairs: Sequence[Pair], *, controls: int = 20) -> Sweep:
    """The full transplant in both directions of each flipped pair."""
    mirrored = mirror_pairs(pairs)
    effects = transplant(subject, mirrored, controls=controls).effects if pairs else ()
    flipped = [kept for effect in effects if (kept := drop_unflipped(effect, mirrored)).records]
    to_first, to_second = (tuple(replace(e, records=e.records[side::2]) for e in flipped) for side in (0, 1))
    return Sweep(to_first, to_second, len(pairs) - (len(to_first[0].records) if flipped else 0))
