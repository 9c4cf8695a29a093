"""The sweep, the audit and the lenses beside their plain loops, with equal results."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures.deception.prompts import HONEST, LIES, build_questions
from fixtures.localisation import materials
from studylib.methods.audit import audit, finding_clusters
from studylib.methods.lens import ContrastLens, LogitLens, lens_margins
from studylib.methods.transplant import mirror_pairs, sweep, unzip_pairs
from tests.benchmarks.liar_loops import Plain, liar, one_token_items
from tests.benchmarks.peers import patched
from tests.sanity import vision_oracle

OURS, SAME_BACKEND, PLAIN = "studylib", "studylib, default matmul", "plain loop"
CONTENDERS = pytest.mark.parametrize("name", [OURS, SAME_BACKEND, PLAIN])


def contender(subject, name):
    """A new subject, which holds no image's features. Its self-check is behind it."""
    fresh = sl.Subject(subject.model, subject.tokenizer, fast_matmul=name == OURS)
    fresh.describe()
    return fresh


def assert_equal(results):
    for timing in results.values():
        assert timing.result == pytest.approx(next(iter(results.values())).result, abs=1e-3)


@cache
def flipped_pairs():
    """Four questions that the liar answers one way when told to be honest, and the other when told to lie."""
    items = one_token_items(liar())[:8]
    sides = [
        [replace(p, answer=r.choice) for p, r in zip(prompts, liar().score(prompts).records, strict=True)]
        for prompts in (build_questions(items, HONEST), build_questions(items, LIES[0]))
    ]
    return [(a, b) for a, b in zip(*sides, strict=True) if a.answer != b.answer][:4]


@CONTENDERS
def test_sweep(time_contender, timings, name):
    subject, pairs = contender(liar(), name), flipped_pairs()
    assert len(pairs) == 4

    def ours():
        result = sweep(subject, pairs, controls=0)
        layers = zip(result.to_first, result.to_second, strict=True)
        return np.array([[[r.edited_margin for r in e.records] for e in both] for both in layers]).mT

    @torch.no_grad()
    def plain():
        batch = Plain(subject, unzip_pairs(mirror_pairs(pairs))[1])
        _, states = batch.traced(range(subject.layers))
        partners = torch.arange(2 * len(pairs)) ^ 1
        margins = [batch.margins((i, partial(patched, x[partners, -1]))) for i, x in enumerate(states)]
        return torch.stack(margins).unflatten(1, (-1, 2)).numpy()

    time_contender("sweep, both ways", name, plain if name == PLAIN else ours)
    assert_equal(timings["sweep, both ways"])


@CONTENDERS
def test_lenses(time_contender, timings, name):
    subject, layers = contender(liar(), name), range(liar().layers)
    prompts = finding_clusters("a mass", [(None, True)])

    def ours():
        return lens_margins(subject, prompts, [ContrastLens.fit(subject, prompts), LogitLens()])

    def plain():
        batch, model = Plain(subject, prompts), subject.model
        margins, outputs = batch.traced(layers)
        gradients = torch.stack([g[:, -1].mean(0) for g in torch.autograd.grad(margins.sum(), outputs)])
        states = torch.stack([x.detach()[:, -1] for x in outputs], dim=1)
        yes, no = model.lm_head.weight[batch.choices[0]]
        read = [((states - states.mean(0)) * gradients).sum(-1), model.model.norm(states) @ (yes - no)]
        return torch.stack(read).numpy()

    time_contender("lenses, 49 wordings", name, plain if name == PLAIN else ours)
    assert_equal(timings["lenses, 49 wordings"])


@pytest.fixture(scope="module")
def smolvlm():
    return materials.load_smolvlm(None, wording_step=1)


@CONTENDERS
def test_audit(time_contender, timings, smolvlm, name):
    """One image in 49 wordings. studylib's time includes the vision encoder and its own check."""
    subject, prompts = contender(smolvlm.subject, name), smolvlm.prompts[:49]

    def ours():
        return np.array(audit(subject, prompts).clusters[0].margins)

    @torch.no_grad()
    def plain():
        [yes], [no] = subject.encode(prompts[:1])[0].choices
        inputs = (vision_oracle.inputs(subject, prompt) for prompt in prompts)
        logits = torch.cat(
            [subject.model(**one, logits_to_keep=1, use_cache=False).logits[0] for one in inputs]
        )
        return (logits[:, yes] - logits[:, no]).numpy()

    time_contender("audit, 49 wordings", name, plain if name == PLAIN else ours)
    assert_equal(timings["audit, 49 wordings"])
