"""Finished work is kept as it completes, and reused only if nothing that it depends on has changed."""

import errno
import multiprocessing
import os
import random
import signal
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import studylib as sl
from fixtures.tiny import tiny_dictionary, tiny_model, tiny_prompts, tiny_subject, tiny_tokenizer
from studylib.engine import engine
from studylib.evidence import store

VECTOR = torch.linspace(-1, 1, 32)
PROMPTS = tiny_prompts(6)


def measure(subject=None, edit=None, prompts=PROMPTS, controls=1):
    subject = subject or tiny_subject("llama", batch_tokens=40)
    return subject.measure(edit or sl.steer(1, VECTOR), prompts, controls=controls)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    with sl.resumable(tmp_path_factory.mktemp("journal")) as journal:
        return journal.directory, measure()


@pytest.mark.cpu
def test_the_same_job_is_reused_whole(first_run):
    with sl.resumable(first_run[0]) as journal:
        assert measure() == first_run[1]
    assert journal.reused == len(PROMPTS)


def measure_changed_model(change):
    subject = tiny_subject("llama", batch_tokens=40)
    change(subject.model)
    return measure(subject)


CHANGES = {
    "one unused weight": lambda: measure_changed_model(
        lambda m: m.model.embed_tokens.weight.data[-1, 0].add_(1e-6)
    ),
    "a patched method": lambda: measure_changed_model(
        lambda m: setattr(m.model.layers[2].mlp, "forward", torch.tanh)
    ),
    "dtype": lambda: measure_changed_model(lambda m: m.bfloat16()),
    "vector": lambda: measure(edit=sl.steer(1, VECTOR.flip(0))),
    "negated weights": lambda: measure_changed_model(
        lambda m: m.model.layers[3].mlp.up_proj.weight.data.neg_()
    ),
    "positions": lambda: measure(edit=sl.steer(1, VECTOR, positions=[3])),
    "a text": lambda: measure(prompts=[replace(PROMPTS[0], text="other"), *PROMPTS[1:]]),
    "an answer": lambda: measure(prompts=[replace(p, answer=1 - p.answer) for p in PROMPTS]),
    "controls": lambda: measure(controls=2),
    "seed": lambda: measure(sl.Subject(tiny_model("llama"), tiny_tokenizer(), batch_tokens=40, seed=1)),
}


@pytest.mark.cpu
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_job_reuses_nothing(first_run, change):
    with sl.resumable(first_run[0]) as journal:
        CHANGES[change]()
    assert journal.used
    assert journal.reused == 0


@pytest.mark.cpu
@pytest.mark.cpu
def test_changed_code_reuses_nothing(first_run, monkeypatch):
    monkeypatch.setattr(engine, "compute_source_fingerprint", lambda: "other")
    with sl.resumable(first_run[0]) as journal:
        measure()
    assert journal.reused == 0


@pytest.mark.cpu
def test_a_dictionary_counts_by_its_weights_and_the_users_own_code_is_never_reused(tmp_path):
    subject = tiny_subject("llama")
    dictionary, reused = tiny_dictionary(subject), []
    for step in (0, 0, 0.1):
        dictionary.sae.W_dec.data[3, 0] += step
        with sl.resumable(tmp_path) as journal:
            measure(subject, sl.ablate(dictionary, 3))
            measure(subject, sl.external(nullcontext), PROMPTS[:1])
        reused.append(journal.reused)
    assert reused == [0, len(PROMPTS), 0]


@pytest.mark.cpu
def test_after_a_full_disk_the_run_resumes(first_run, tmp_path, monkeypatch):
    def fill_up(descriptor):
        if any(tmp_path.rglob("*.json")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, sl.resumable(tmp_path):
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(OSError, match="No space"):
            measure()
    with sl.resumable(tmp_path) as journal:
        assert measure() == first_run[1]
    assert 0 < journal.reused < len(PROMPTS)


STUDY = """
import os, pathlib, signal, torch
import studylib as sl
from fixtures.tiny import tiny_prompts, tiny_subject

def test_study(study):
    subject, edit = tiny_subject("llama", batch_tokens=60), sl.steer(1, torch.linspace(-1, 1, 32))
    pathlib.Path("started").touch()
    study.keep("scores", lambda: subject.score(tiny_prompts(8)))
    study.keep("effect", lambda: subject.measure(edit, tiny_prompts(24), controls=3))
    pathlib.Path("ended").touch()
"""


def run_study(directory):
    """In a process forked from a server that has the imports behind it."""
    os.chdir(directory)
    torch.set_num_threads(1)
    with (directory / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        raise SystemExit(pytest.main(["-q", "-p", "no:cacheprovider", "--study-dir=run", "test_study.py"]))


@pytest.mark.thorough
def test_a_study_killed_at_20_random_moments_resumes_to_the_same_records(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "studylib.plugin")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            __name__,
            "studylib.engine.subject",
            "studylib.report.page",
            "transformers.models.llama.modeling_llama",
        ]
    )

    def start_study(directory):
        directory.mkdir(exist_ok=True)
        (directory / "test_study.py").write_text(STUDY)
        process = context.Process(target=run_study, args=(directory,))
        process.start()
        while process.is_alive() and not (directory / "started").exists():
            time.sleep(0.005)
        return process

    def finish_study(directory):
        process = start_study(directory)
        process.join()
        assert process.exitcode == 0, (directory / "log").read_text()
        assert not (directory / "run" / ".journal").exists()
        return [store.read(directory / "run" / "records" / f"{name}.json") for name in ("scores", "effect")]

    expected = finish_study(tmp_path / "whole")
    begin, end = ((tmp_path / "whole" / mark).stat().st_mtime for mark in ("started", "ended"))
    rng, resumed = random.Random(0), 0
    for trial in range(20):
        process = start_study(directory := tmp_path / str(trial))
        time.sleep(rng.uniform(0, 1.1 * (end - begin)))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert finish_study(directory) == expected
        resumed += "Resumed: reused" in (directory / "log").read_text()
    assert resumed
