"""Equal content gives equal fingerprints, and any change of data, model or code gives another."""

import copy
import functools
import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import studylib as sl
from fixtures.tiny import tiny_dictionary, tiny_model, tiny_prompts, tiny_subject
from studylib.evidence.journal import Journal
from studylib.fingerprint import compute_fingerprint

SCALE = 1

plain_values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([0.0, 1.0, "1", "", "a', 'b", "a", b"a"]),
    lambda items: (
        st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(st.sampled_from("ab"), items)
    ),
    max_leaves=4,
)


@given(plain_values, plain_values)
@settings(derandomize=True, deadline=None, max_examples=150)
@pytest.mark.cpu
def test_plain_values_have_equal_fingerprints_only_if_they_are_equal(first, second):
    assert compute_fingerprint(first) == compute_fingerprint(copy.deepcopy(first)) is not None
    assert (compute_fingerprint(first) == compute_fingerprint(second)) == (repr(first) == repr(second))


@dataclass
class Settings:
    scale: float

    @property
    def doubled(self):
        return 2 * self.scale


class Declared:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def get_fingerprint_inputs(self):
        return self.value


def make_cached_loader(value):
    load = functools.cache(lambda: [])
    load().append(value)
    return load


FACTORIES = {
    "array": lambda i: np.full((2, 3), i).T,
    "array shape": lambda i: np.zeros((i + 1, 2 - i)),
    "tensor": lambda i: torch.full((2, 3), i, dtype=torch.bfloat16).T,
    "tensor dtype": lambda i: torch.zeros(2, dtype=(torch.float16, torch.bfloat16)[i]),
    "image": lambda i: PIL.Image.new("L", (2, 2), i),
    "dataclass": Settings,
    "declared inputs": Declared,
    "slice": slice,
    "regular expression": lambda i: re.compile("ab"[i]),
    "ufunc": lambda i: (np.sin, np.cos)[i],
    "closure": lambda i: lambda: i,
    "default": lambda i: lambda *, value=i: value,
    "code": lambda i: (lambda x: x + 1, lambda x: x - 1)[i],
    "partial": lambda i: functools.partial(max, i),
    "decorated function": lambda i: torch.no_grad()(lambda: i),
    "cached result": make_cached_loader,
    "edit": lambda i: sl.steer(1, [1.0, i]),
}


@pytest.mark.parametrize("kind", FACTORIES)
@pytest.mark.cpu
def test_values_are_hashed_by_content(kind):
    first, repeated, other = (compute_fingerprint(FACTORIES[kind](i)) for i in (0, 0, 1))
    assert first == repeated != other


def read_scale():
    return SCALE


@pytest.mark.cpu
def test_a_function_includes_the_globals_of_its_helpers(monkeypatch):
    before = compute_fingerprint(lambda: read_scale())
    assert compute_fingerprint(lambda: read_scale()) == before
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert compute_fingerprint(lambda: read_scale()) not in (before, None)


MODEL_CHANGES = {
    "weight": lambda mlp, _: mlp.up_proj.weight.data[0, 0].add_(1e-6),
    "hook": lambda mlp, _: mlp.register_forward_hook(lambda module, inputs, output: 0 * output),
    "instance method": lambda mlp, _: setattr(mlp, "forward", torch.tanh),
    "class method": lambda mlp, monkeypatch: monkeypatch.setattr(type(mlp), "forward", lambda self, x: x),
    "module function": lambda mlp, monkeypatch: monkeypatch.setattr(
        f"{type(mlp).__module__}.rotate_half", lambda x: x
    ),
    "attribute": lambda mlp, _: setattr(mlp.config, "rms_norm_eps", 0.5),
}


@pytest.mark.parametrize("change", MODEL_CHANGES)
@pytest.mark.cpu
def test_a_model_includes_more_than_its_weights(change, monkeypatch):
    model = tiny_model("llama")
    before = compute_fingerprint(model)
    assert compute_fingerprint(tiny_model("llama")) == before
    MODEL_CHANGES[change](model.model.layers[2].mlp, monkeypatch)
    assert compute_fingerprint(model) not in (before, None)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.cpu
def test_a_measurement_leaves_the_fingerprints_unchanged(family):
    subject = tiny_subject(family)
    dictionary = tiny_dictionary(subject)
    values = [subject.model, subject.tokenizer, dictionary.sae]
    before = list(map(compute_fingerprint, values))
    subject.measure(sl.ablate(dictionary, 3), tiny_prompts(2), controls=1)
    assert None not in before
    assert list(map(compute_fingerprint, values)) == before


@pytest.mark.parametrize("part", [threading.Lock(), (i for i in "a"), torch.zeros(1, device="meta")])
@pytest.mark.cpu
def test_an_opaque_part_gives_none(part):
    assert compute_fingerprint({"a": [1, lambda: part]}) is None


@pytest.mark.cpu
def test_a_cyclic_value_has_the_same_fingerprint_in_another_process():
    source = "value = [{'a', 'b', 'c', 'd'}]; value.append(value); result = compute_fingerprint(value)"
    exec(source, namespace := {"compute_fingerprint": compute_fingerprint})
    command = [sys.executable, "-c", f"from studylib.fingerprint import *; {source}; print(result)"]
    assert subprocess.check_output(command, text=True).strip() == namespace["result"]


SUBJECTS = """
import studylib as sl
from fixtures.tiny import tiny_dictionary, tiny_subject
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from studylib.fingerprint import compute_fingerprint

subjects = [tiny_subject(), tiny_subject("gpt2"), tiny_vision_subject(), tiny_vision_subject("idefics3")]
values = [*subjects, sl.ablate(tiny_dictionary(subjects[0]), 3)]
print(*map(compute_fingerprint, values))
for subject in subjects[2:]:
    subject.score([sl.Prompt("q", ("a", "b"), 0, image=tiny_image(0))])
print(*map(compute_fingerprint, values))
"""


@pytest.mark.thorough
def test_subjects_have_the_same_fingerprints_in_every_process_and_after_use(pytestconfig):
    """Resuming and sharing between workers depend on it."""
    lines = []
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", SUBJECTS]
        lines += subprocess.check_output(
            command, cwd=pytestconfig.rootpath, env=environment, text=True
        ).splitlines()
    assert lines == [lines[0]] * 4
    assert "None" not in lines[0]


@pytest.mark.cpu
def test_a_discarded_journal_entry_is_neither_counted_nor_read_again(tmp_path):
    for key in "ab":
        Journal(tmp_path).write(key, {0: 0.5, 1: 1.5})
    journal = Journal(tmp_path)
    assert journal.read("a") == journal.read("b") == {0: 0.5, 1: 1.5}
    journal.discard("a")
    assert (journal.reused, journal.read("a"), [path.name for path in tmp_path.iterdir()]) == (2, {}, ["b"])
