"""The feature toggle: find the feature that differs most across flipped pairs, and exchange it alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from studylib.edits.dictionary import Dictionary
from studylib.edits.features import Features, toggle
from studylib.engine.edit import Delta, Edit, SiteContext
from studylib.engine.plan import validate_control_count
from studylib.engine.subject import Subject
from studylib.evidence.localisation import Toggle
from studylib.methods.audit import Pair
from studylib.methods.selection import mean_code, separations
from studylib.methods.transplant import drop_unflipped, mirror_pairs, unzip_pairs

RANKING_LENGTH = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class Redirected(Features):
    """One feature's toggle, with its length and sign at each token, but along the unit vector `direction`."""

    direction: Tensor

    def bind(self, context: SiteContext) -> Delta:
        compute_delta, direction = super().bind(context), self.direction.to(context.device)
        own = torch.nn.functional.normalize(self.dictionary.directions(self.features)[0], dim=0).to(
            context.device
        )
        return lambda x, tokens: torch.outer(compute_delta(x, tokens) @ own, direction)


def split_pairs(subject: Subject, pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """No image is in both halves, nor any cluster."""
    encoded = subject.encode([first for first, _ in pairs]) if pairs else []
    groups = [t.image.key if t.image else t.prompt.cluster or t.key for t in encoded]
    side = {group: i % 2 for i, group in enumerate(dict.fromkeys(groups))}
    if len(side) < 2:
        raise ValueError(
            f"The flipped pairs come from {len(side)} images or clusters. A toggle needs at least two: "
            "some to choose the feature on, and others to score it on."
        )
    choose, score = ([p for p, g in zip(pairs, groups, strict=True) if side[g] == half] for half in (0, 1))
    return choose, score


def toggle_feature(
    subject: Subject,
    dictionary: Dictionary,
    pairs: Sequence[Pair],
    *,
    feature: int | None = None,
    controls: int = 20,
) -> Toggle:
    """Ranks features on half the pairs, and toggles the best, or the given `feature`, on the other half.

    The rank is the size of the mean difference, first prompt minus second, times the decoder row's norm.
    A control makes the same change along another feature that fires, the way that one differs itself.
    """
    controls = validate_control_count(controls)
    choose, score = split_pairs(subject, pairs)
    both = subject.last_states([prompt for pair in choose for prompt in pair], dictionary.source)
    states = [both[0::2], both[1::2]]
    first, second = (mean_code(dictionary, side).cpu() for side in states)
    firing = ((first != 0) | (second != 0)).nonzero()[:, 0]
    if not len(firing):
        raise ValueError(
            f"No feature fires at the answer position. Is layer {dictionary.layer} the right site?"
        )
    sizes = (first - second)[firing].abs() * dictionary.directions(firing.tolist()).norm(dim=1).cpu()
    ranked = firing[sizes.argsort(descending=True, stable=True)].tolist()
    [feature] = dictionary.features(ranked[0] if feature is None else feature)

    rng, signs = np.random.default_rng(subject.seed), torch.where(first >= second, 1, -1)
    others = rng.permutation([f for f in ranked if f != feature])[:controls].tolist()
    directions = torch.from_numpy(
        rng.standard_normal((controls, dictionary.sae.W_dec.shape[1]), dtype=np.float32)
    )
    directions[: len(others)] = (
        dictionary.directions(others).cpu() * (signs[others] * signs[feature])[:, None]
    )
    donors, targets = unzip_pairs(mirrored := mirror_pairs(score))
    edit = toggle(dictionary, feature, donors)
    matched = [
        Edit(f"matched feature {i}", (Redirected(**vars(edit.sites[0]), direction=row / row.norm()),))
        for i, row in enumerate(directions)
    ]
    effect = drop_unflipped(subject.measure(edit, targets, controls=matched), mirrored)
    if not effect.records:
        raise ValueError("The model answers none of the pairs as stated. Take them from flipped_pairs.")
    ranking = tuple(separations(dictionary, ranked[:RANKING_LENGTH], states))
    return Toggle(feature, dictionary.layer, ranking, effect)
