"""`study.keep` computes a result once, and never returns that of other inputs."""

import os
import random
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import studylib as sl
from fixtures.planted import CAUSE, planted_dictionary, planted_prompts, planted_subject
from studylib.plugin.study import Study

pytestmark = pytest.mark.cpu
SETTINGS = {"scale": 1}


@pytest.fixture
def keep(tmp_path):
    """Each call has its own Study, as a worker does."""
    return lambda compute, **options: Study(tmp_path / "run").keep("r", compute, **options)


def log_call(path):
    with path.open("a") as file:
        file.write("x")


def test_equal_inputs_are_computed_once(keep, tmp_path):
    log_path = tmp_path / "calls"

    def make_compute(vector):
        return lambda: log_call(log_path) or vector.tolist()

    assert [keep(make_compute(torch.ones(2))) for _ in range(3)] == [[1, 1]] * 3
    assert log_path.read_text() == "x"
    with pytest.raises(ValueError, match=r"name 'r' was already used with different inputs \(vector\)"):
        keep(make_compute(torch.zeros(2)))
    assert keep(make_compute(torch.ones(2))) == [1, 1]


def test_opaque_inputs_are_computed_again_unless_declared(tmp_path):
    study, lock, calls = Study(tmp_path), threading.Lock(), []

    def compute():
        calls.append(1)
        return lock.locked()

    assert [study.keep("opaque", compute) for _ in range(2)] == [False] * len(calls) == [False] * 2
    assert [study.keep("declared", compute, inputs="v1") for _ in range(2)] == [False] * 2
    assert len(calls) == 3
    with lock:
        for name, inputs in [("opaque", None), ("declared", "v2")]:
            with pytest.raises(ValueError, match="different inputs"):
                study.keep(name, compute, inputs=inputs)


def get_scale():
    return SETTINGS["scale"]


class Holder(SimpleNamespace):
    def get_value(self):
        return self.value


@pytest.mark.parametrize(
    "kind",
    [
        "global",
        "helper",
        "attribute",
        "partial",
        "consumed",
        "file",
        "directory",
        "subdirectory",
        "global hook",
        "environment",
        "torch",
        "random",
    ],
)
def test_a_changed_input_raises(kind, keep, tmp_path, monkeypatch):
    holder, queue, data_directory = Holder(value=1), [1, 2], tmp_path / "data"
    data_directory.mkdir()
    (path := data_directory / "prompts.csv").write_text("1")
    compute, change = {
        "global": (lambda: get_scale(), lambda: monkeypatch.setitem(SETTINGS, "scale", 2)),
        "helper": (lambda: get_scale(), lambda: monkeypatch.setitem(globals(), "get_scale", lambda: 2)),
        "attribute": (holder.get_value, lambda: setattr(holder, "value", 2)),
        "partial": (partial(sum, queue), queue.pop),
        "consumed": (lambda: queue.pop(), lambda: None),
        "file": (lambda: path.read_text(), lambda: path.write_text("2")),
        "directory": (
            lambda: [p.read_text() for p in data_directory.iterdir()],
            lambda: path.write_text("22"),
        ),
        "subdirectory": (lambda: (tmp_path / "data/prompts.csv").read_text(), lambda: path.write_text("22")),
        "global hook": (
            lambda: torch.nn.Identity()(1),
            lambda: monkeypatch.setitem(torch.nn.modules.module._global_forward_hooks, -1, lambda *_: 2),
        ),
        "environment": (lambda: os.getenv("STUDY_LAYER"), lambda: monkeypatch.setenv("STUDY_LAYER", "2")),
        "torch": (lambda: torch.rand(1).item(), lambda: torch.manual_seed(1)),
        "random": (lambda: random.random(), lambda: random.seed(1)),
    }[kind]
    keep(compute)
    change()
    with pytest.raises(ValueError, match="different inputs"):
        keep(compute)


def test_autocast_is_an_input(keep):
    def compute():
        return (torch.full((1, 1), 1.001) @ torch.ones(1, 1)).item()

    keep(compute)
    with torch.autocast("cpu"), pytest.raises(ValueError, match="torch's dtypes"):
        keep(compute)


def test_a_caller_cannot_alter_what_others_get(keep):
    keep(list).append(1)
    assert keep(list) == []


def test_the_documented_test_over_two_models_raises_for_the_second(keep, capsys):
    def run_test(model):
        sae, prompts = planted_dictionary(), planted_prompts(20)
        return keep(lambda: print("computed") or model.measure(sl.ablate(sae, CAUSE), prompts))

    assert run_test(planted_subject()).verdict == run_test(planted_subject()).verdict == "effect"
    assert capsys.readouterr().out == "computed\n"
    without_cause = planted_subject()
    without_cause.model.model.layers[2].mlp.down_proj.weight.data.zero_()
    with pytest.raises(ValueError, match=r"different inputs \(model\)"):
        run_test(without_cause)
