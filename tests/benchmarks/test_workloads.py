"""Whole workloads beside the peers, with the gate on and no controls."""

from functools import cache, partial

import numpy as np
import pytest

from tests.benchmarks import peers
from tests.benchmarks.timing import Timing, find_best_peer, time_in_turns
from tests.benchmarks.workloads import Workload, workload

DEFAULTS, SAME_MATMUL = "studylib", "studylib, same matmul"
PEERS = {
    "dense": (peers.run_plain_hooks, peers.nnsight, peers.transformer_lens, peers.sae_lens),
    "paper": (peers.run_plain_hooks, peers.nnsight, peers.sae_lens),
    "sweep": (peers.run_plain_hooks, peers.nnsight, peers.transformer_lens, peers.run_key_value_cache),
    "unshared": (peers.run_plain_hooks, peers.nnsight),
}
ROUNDS = {"dense": 3, "paper": 3, "sweep": 7, "unshared": 3}
TARGETS = {
    "dense": 2.5,
    "paper": 9,
    "sweep": 2.5,
    "unshared": 1,
}  # on the same matrix backend, and so with defaults too


@cache
def expected(job):
    margins = peers.run_plain_hooks(workload(job).sample())
    assert np.abs(margins[1:] - margins[0]).max() > 0.005, "a contender that edited nothing would agree"
    return margins


def compete(time_contender, timings, job, name, contender, work):
    """A sample must match plain hooks before the timing, and the whole every earlier contender after it."""
    np.testing.assert_allclose(contender(work.sample()), expected(job), rtol=0, atol=1e-3)
    margins = time_contender(job, name, lambda: contender(work))
    for other, timing in timings[job].items():
        np.testing.assert_allclose(
            margins, timing.result, rtol=0, atol=1e-3, err_msg=f"{name} against {other}"
        )


def get_timings(timings, job, *needed):
    if absent := [name for name in needed if name not in timings[job]]:
        pytest.skip(f"{', '.join(absent)} did not run on {job} in this session")
    return timings[job]


@pytest.mark.parametrize("name", [SAME_MATMUL, DEFAULTS], ids=["same_matmul", "defaults"])
@pytest.mark.parametrize("job", PEERS)
def test_studylib(time_contender, timings, job, name):
    work = workload(job) if name == DEFAULTS else workload(job).with_default_matmul()
    compete(time_contender, timings, job, name, Workload.run_studylib, work)


@pytest.mark.parametrize(("job", "peer"), [(job, peer) for job in PEERS for peer in PEERS[job]])
def test_peer(time_contender, timings, job, peer):
    compete(time_contender, timings, job, peer.__name__, peer, workload(job))


@pytest.mark.parametrize("job", PEERS)
def test_the_lead_over_the_best_peer(timings, job):
    """The contenders take turns, and medians count: a shared machine's speed drifts by more than a target's slack."""
    peer, work = peers.run_key_value_cache if job == "sweep" else peers.nnsight, workload(job)
    assert peer.__name__ not in timings[job] or find_best_peer(timings[job]) == peer.__name__
    turns = {
        DEFAULTS: (Workload.run_studylib, work),
        SAME_MATMUL: (Workload.run_studylib, work.with_default_matmul()),
        peer.__name__: (peer, work),
    }
    for contender, own in turns.values():
        np.testing.assert_allclose(contender(own.sample()), expected(job), rtol=0, atol=1e-3)
    medians, _ = time_in_turns([partial(*turn) for turn in turns.values()], ROUNDS[job])
    seconds = dict(zip(turns, medians, strict=True))
    timings[f"{job}, in turns"] = {name: Timing(median) for name, median in seconds.items()}
    for name in (SAME_MATMUL, DEFAULTS):
        assert seconds[peer.__name__] / seconds[name] >= TARGETS[job], name


@pytest.mark.parametrize("job", PEERS)
def test_peak_memory_is_within_half_again_of_plain_hooks(timings, job):
    results = get_timings(timings, job, DEFAULTS, "run_plain_hooks")
    if results[DEFAULTS].growth is None:
        pytest.skip("peak memory is read from Linux's /proc")
    weights = workload(job).weight_bytes()
    assert (weights + results[DEFAULTS].growth) / (weights + results["run_plain_hooks"].growth) <= 1.5
