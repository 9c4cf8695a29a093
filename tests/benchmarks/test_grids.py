"""Patching grids on GPT-2 with swap donors, in CPU time on one thread. A lead under its target fails."""

from functools import partial

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures.circuits import peers
from fixtures.circuits.study import MODEL
from tests.benchmarks.timing import Timing, time_in_turns

TARGETS = {"heads": {"resuming loop": 2, "TransformerLens": 5}, "positions": {"TransformerLens": 8}}


@pytest.fixture(scope="module")
def subjects():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    default = sl.Subject.load(MODEL, add_bos=True, device="cpu")
    same_matmul = sl.Subject(default.model, default.tokenizer, add_bos=True, fast_matmul=False)
    yield {"studylib": default, "studylib, same matmul": same_matmul}
    torch.set_num_threads(thread_count)
    peers.load_bridge.cache_clear()


def compute_shifts(subject, job, over):
    return sl.measure_grid(subject, job.prompts, job.donors, over=over).shifts


@pytest.mark.parametrize(("over", "prompt_count"), [("heads", 8), ("positions", 4)])
def test_a_grid_leads_its_peers(subjects, timings, over, prompt_count):
    job, results = peers.build_job(subjects["studylib"].tokenizer, prompt_count), timings[f"grid of {over}"]
    contenders = {
        **{name: partial(compute_shifts, subject, job, over) for name, subject in subjects.items()},
        "resuming loop": partial(peers.patch_with_resuming_loop, job, subjects["studylib"].model),
        "TransformerLens": partial(peers.patch_with_transformer_lens, job, over),
    }
    peers.load_bridge()(job.tokens)  # loading and first-call checks are not timed
    for subject in subjects.values():
        subject.measure(sl.zero_ablate(sl.Head(11, 0)), job.prompts, controls=0)
    names = [*subjects, *TARGETS[over]]
    for name, seconds, shifts in zip(names, *time_in_turns([contenders[n] for n in names], 1), strict=True):
        results[name] = Timing(seconds, result=shifts)
    offset = int(over == "positions")  # the output of a block is the input of the next
    for name in subjects:
        for peer, target in TARGETS[over].items():
            np.testing.assert_allclose(
                results[name].result[: 12 - offset], results[peer].result[offset:], atol=1e-3
            )
            assert results[peer].seconds / results[name].seconds >= target, f"{name} against {peer}"
