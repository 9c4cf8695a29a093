"""Finding the features and the direction that tell two conditions apart, at the final token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from studylib.edits.dictionary import Dictionary
from studylib.engine.subject import Subject
from studylib.evidence.separation import Firing, Separation
from studylib.models.hook_points import HookPoint
from studylib.prompts.prompt import Prompt

Prompts = Sequence[Prompt]


def mean_activations(subject: Subject, dictionary: Dictionary, prompts: Prompts) -> Tensor:
    """Every feature's mean final-token activation, [features]."""
    return mean_code(dictionary, subject.last_states(prompts, dictionary.source))


def mean_code(dictionary: Dictionary, states: Tensor) -> Tensor:
    """Encodes a few prompts at a time, as a wide dictionary's codes dwarf the states."""
    return torch.stack([dictionary.encode(part).sum(0) for part in states.split(256)]).sum(0) / len(states)


def rank_features(
    subject: Subject, dictionary: Dictionary, positive: Prompts, negative: Prompts, *, count: int = 1
) -> list[Separation]:
    """The `count` features of the whole dictionary whose mean on `positive` most exceeds that on `negative`.

    Their AUCs are in-sample and maximised by this choice. `separation` scores a feature on other prompts.
    """
    if not 1 <= count <= dictionary.size:
        raise ValueError(
            f"count must lie between 1 and the dictionary's {dictionary.size} features: {count}."
        )
    states = [subject.last_states(prompts, dictionary.source) for prompts in (positive, negative)]
    difference = mean_code(dictionary, states[0]) - mean_code(dictionary, states[1])
    return separations(dictionary, difference.argsort(descending=True, stable=True)[:count].tolist(), states)


def separation(
    subject: Subject, dictionary: Dictionary, feature: int, positive: Prompts, negative: Prompts
) -> Separation:
    states = [subject.last_states(prompts, dictionary.source) for prompts in (positive, negative)]
    return separations(dictionary, [feature], states)[0]


def separations(dictionary: Dictionary, features: list[int], states: list[Tensor]) -> list[Separation]:
    positive, negative = (map(tuple, dictionary.encode(side, features).T.tolist()) for side in states)
    return list(map(Separation, features, positive, negative))


def firing(subject: Subject, dictionary: Dictionary, feature: int, prompts: Prompts) -> Firing:
    """Where in each prompt the feature fires. The first token, with its outsize norm, is left out."""
    last, earlier = [0.0] * len(prompts), [0.0] * len(prompts)
    for i, states in subject.states(prompts, dictionary.source, "all"):
        *before, last[i] = dictionary.encode(states, [feature])[:, 0].tolist()
        earlier[i] = max(before, default=0.0)
    return Firing(feature, tuple(last), tuple(earlier))


def mean_difference(subject: Subject, layer: int | HookPoint, positive: Prompts, negative: Prompts) -> Tensor:
    """The mean final-token state of `positive` minus that of `negative`: a direction to steer along."""
    return subject.last_states(positive, layer).mean(0) - subject.last_states(negative, layer).mean(0)
