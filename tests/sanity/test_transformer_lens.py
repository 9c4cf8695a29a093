"""Grids and path patches on GPT-2 equal TransformerLens's within 1e-3. The benchmark compares every cell."""

from functools import partial

import pytest
import torch

import studylib as sl
from fixtures.circuits import peers
from fixtures.circuits.study import INDUCTION, MODEL, NAME_MOVERS, S_INHIBITION

pytestmark = [pytest.mark.small, pytest.mark.xdist_group("transformer-lens")]


@pytest.fixture(scope="module")
def subject():
    yield sl.Subject.load(MODEL, add_bos=True, device="cpu")
    peers.load_bridge.cache_clear()


@pytest.fixture(scope="module")
def job(subject):
    return peers.build_job(subject.tokenizer, 2)


@pytest.fixture(scope="module")
def caches(job):
    with torch.no_grad():
        return [peers.load_bridge().run_with_cache(tokens)[1] for tokens in (job.tokens, job.donor_tokens)]


@pytest.mark.parametrize(
    ("over", "cells"),
    [
        ("heads", [(0, 1), (3, 0), (5, 5), (8, 6), (9, 9), (10, 7), (11, 5), (11, 10)]),
        ("positions", [(0, 4), (0, 10), (5, 10), (6, 12), (7, 14), (10, 14)]),
    ],
)
def test_a_grid_equals_its_patching_functions(subject, job, over, cells):
    shifts = sl.measure_grid(subject, job.prompts, job.donors, over=over).shifts
    offset = over == "positions"  # the output of a block is the input of the next
    expected = peers.patch_with_transformer_lens(job, over, [(layer + offset, i) for layer, i in cells])
    assert [shifts[cell] for cell in cells] == pytest.approx(expected, abs=1e-3)
    assert abs(expected).max() > 1


def test_a_grid_over_mlps_equals_its_hooks(subject, job, caches):
    shifts = sl.measure_grid(subject, job.prompts, job.donors, over="mlps").shifts[:, 0]
    names = [f"blocks.{layer}.hook_mlp_out" for layer in (0, 5, 11)]
    expected = [compute_shift(job, create_replacement_hooks(caches[1], [name])) for name in names]
    assert shifts[[0, 5, 11]] == pytest.approx(expected, abs=1e-3)


def create_hooks(source, heads, hook_name):
    """Hooks that take the tensor of each of `heads` from the cache `source`."""

    def assign(name, index, x, hook):
        return x.index_copy(2, torch.tensor([index]), source[name][:, :, [index]])

    names = [f"blocks.{head.layer}.attn.{hook_name}" for head in heads]
    return [(name, partial(assign, name, head.index)) for name, head in zip(names, heads, strict=True)]


def create_replacement_hooks(source, names):
    return [(name, lambda x, hook, name=name: source[name].clone()) for name in names]


@torch.no_grad()
def compute_shift(job, hooks):
    model = peers.load_bridge()
    logits = model.run_with_hooks(job.tokens, fwd_hooks=hooks)
    return float(job.compute_margin(logits) - job.compute_margin(model(job.tokens)))


@pytest.mark.parametrize(
    ("senders", "side", "heads"),
    [
        (NAME_MOVERS, "logits", []),
        (S_INHIBITION, "Query", NAME_MOVERS),
        (INDUCTION, "Key", S_INHIBITION),
        (INDUCTION, "Value", S_INHIBITION),
    ],
    ids=["logits", "query", "key", "value"],
)
def test_a_path_patch_equals_a_pass_with_every_other_sublayer_frozen(
    subject, job, caches, senders, side, heads
):
    (clean, donor), model = caches, peers.load_bridge()
    names = [f"blocks.{layer}.{hook}" for layer in range(12) for hook in ("attn.hook_z", "hook_mlp_out")]
    hooks = create_replacement_hooks(clean, names) + create_hooks(donor, senders, "hook_z")
    if heads:
        with torch.no_grad(), model.hooks(fwd_hooks=hooks):
            _, frozen = model.run_with_cache(job.tokens)
        hooks = create_hooks(frozen, heads, f"hook_{side[0].lower()}")
    expected = compute_shift(job, hooks)
    receivers = [getattr(sl, side)(head.layer, head.index) for head in heads] or "logits"
    effect = subject.measure(sl.path_patch(senders, receivers, job.donors), job.prompts, controls=0)
    assert effect.metrics["margin"].shift == pytest.approx(expected, abs=1e-3)
    assert abs(expected) > 0.01
