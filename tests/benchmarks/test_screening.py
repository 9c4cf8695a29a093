"""Screening on the instructed liar and its SAE, beside the ablation of every feature that fires."""

from functools import cache

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures.deception import materials
from fixtures.deception.prompts import LIES, build_questions
from fixtures.deception.tiers import SMALL
from studylib.evidence.screening import Screening
from studylib.methods.screening import estimate_effects, screen
from tests.benchmarks.liar_loops import Plain, liar, one_token_items

PROMPTS = 24


@cache
def job():
    subject = liar()
    dictionary, prompts = (
        materials.load_dictionary(SMALL),
        build_questions(one_token_items(subject)[:PROMPTS], LIES[0]),
    )
    subject.measure(sl.ablate(dictionary, 0), prompts[:2], controls=0)  # the dictionary's one-off check
    return subject, dictionary, prompts


@pytest.mark.parametrize("name", ["studylib", "plain backward pass"])
def test_estimates(time_contender, timings, name):
    subject, dictionary, prompts = job()

    def ours():
        shifts = np.zeros(dictionary.size)
        for estimate in estimate_effects(subject, dictionary, prompts):
            shifts[estimate.feature] = estimate.estimated_shift
        return shifts

    def plain():
        batch = Plain(subject, prompts)
        margins, [states] = batch.traced([dictionary.layer])
        [gradient], edited = torch.autograd.grad(margins.mean(), states), batch.positions > 0
        slopes = gradient[edited] @ dictionary.directions(range(dictionary.size)).T
        return -(dictionary.encode(states.detach()[edited]) * slopes).sum(0).numpy()

    found = time_contender("estimates", name, ours if name == "studylib" else plain)
    assert found == pytest.approx(next(iter(timings["estimates"].values())).result, abs=1e-3)


@pytest.mark.parametrize("name", ["studylib, ranking", "studylib, with top 20", "ablate all that fire"])
def test_screening(time_contender, benchmark, name):
    """The exhaustive contender is studylib's own `compare`, which is far faster than a hook loop."""
    subject, dictionary, prompts = job()

    def exhaustive():
        states = torch.cat([x for _, x in subject.states(prompts, dictionary.layer, "all")])
        firing = dictionary.encode(states).any(0).nonzero()[:, 0].tolist()
        effects = subject.compare([sl.ablate(dictionary, f) for f in firing], prompts, controls=0)
        return Screening((), dict(zip(firing, effects, strict=True))).shifts

    contenders = {
        "studylib, ranking": lambda: estimate_effects(subject, dictionary, prompts),
        "studylib, with top 20": lambda: screen(subject, dictionary, prompts, controls=0),
        "ablate all that fire": exhaustive,
    }
    exact = time_contender("screening", name, contenders[name])
    if name == "ablate all that fire":
        screened = screen(subject, dictionary, prompts, controls=0).shifts
        largest = sorted(exact, key=lambda feature: -abs(exact[feature]))[:10]
        found = len(set(largest) & set(screened))
        benchmark.extra_info.update(firing=len(exact), found_of_10=found)
        print(f"{len(exact)} features fire; the top 20 by estimate hold {found} of the 10 largest effects")
        assert screened == pytest.approx({feature: exact[feature] for feature in screened}, abs=1e-3)
        assert found >= 8
