"""The engine's shortcuts give what plain hooks give."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import studylib as sl
from fixtures.tiny import tiny_dictionary, tiny_prompts, tiny_subject
from tests.sanity import oracle

pytestmark = pytest.mark.cpu
subject_of = cache(tiny_subject)
VECTOR = torch.linspace(-1, 1, 32)


@pytest.fixture(params=["gemma2", "llama", "gpt2"])
def subject(request):
    subject = subject_of(request.param)
    assert subject.describe()["pass"] == "shared prefixes"
    return subject


def test_ablations_agree_with_plain_hooks(subject):
    dictionary, prompts = tiny_dictionary(subject), tiny_prompts(6)
    firing = dictionary.encode(subject.last_states(prompts, 1)).sum(0).topk(3).indices.tolist()
    cases = [(firing[:1], 0.0), (firing, 0.0), ([7, 8], [2.0, 0.5])]
    effects = subject.compare([sl.ablate(dictionary, f, to=to) for f, to in cases], prompts, controls=0)
    for effect, case in zip(effects, cases, strict=True):
        oracle.assert_agrees(
            subject, effect, prompts, lambda i, n, case=case: [(1, oracle.ablated(dictionary.sae, *case))]
        )
    assert max(r.reach for r in effects[1].records) > 0.1


def test_a_sweep_of_patches_agrees_with_plain_hooks(subject):
    prompts, donors = tiny_prompts(3), tiny_prompts(3, seed=1)
    for layer, effect in enumerate(
        subject.compare([sl.patch(i, donors) for i in range(4)], prompts, controls=0)
    ):

        def hooks(i, n, layer=layer):
            donor = oracle.states(subject.model, oracle.tokens(subject.tokenizer, donors[i])[0], layer)[-1]
            return [(layer, lambda x: x.index_copy(0, torch.tensor([n - 1]), donor[None]))]

        oracle.assert_agrees(subject, effect, prompts, hooks)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    texts=st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=5),
    layers=st.sets(st.integers(0, 3), min_size=1, max_size=2),
    position=st.sampled_from(["all", "last", 1, 2, -2, -3]),
    batch_tokens=st.sampled_from([1, 12, 500]),
)
def test_prompts_that_repeat_or_begin_each_other_get_their_own_edit(texts, layers, position, batch_tokens):
    base = subject_of("gemma2")
    base.engine.batch_tokens = batch_tokens
    prompts = [sl.Prompt(text, ("ab", "aa", "b"), 0) for text in texts]
    try:
        effect = base.measure(sl.steer(sorted(layers), VECTOR, positions=position), prompts, controls=0)
    finally:
        base.engine.batch_tokens = None

    def hooks(i, n):
        rows = slice(1, None) if position == "all" else (-1 if position == "last" else position) % n
        return [(layer, oracle.add(VECTOR, rows)) for layer in layers]

    oracle.assert_agrees(base, effect, prompts, hooks)
