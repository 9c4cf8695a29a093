"""Stored results come back as they were, and a bad file is refused by name."""

import json
import os
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.handmade import handmade_effect, handmade_scores
from studylib.evidence import store

pytestmark = pytest.mark.cpu


@dataclass(frozen=True)
class Arms:
    effects: dict


@pytest.fixture
def path(tmp_path):
    store.save(handmade_effect(), tmp_path / "result.json")
    return tmp_path / "result.json"


def write_node(path, node):
    path.write_text(json.dumps({"studylib": 2, "sha256": store.digest(node), "result": node}))


leaves = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a$"\n\u2028é\ud800')
)
keys = st.sampled_from(["a", "$list", "$type", "$dict", 1, None, (1, "b")])
values = st.recursive(
    leaves, lambda v: st.lists(v) | st.lists(v).map(tuple) | st.dictionaries(keys, v), max_leaves=8
)


@given(values)
@settings(derandomize=True, deadline=None, max_examples=40)
def test_values_keep_their_types(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "value.json"
    store.save(value, path)
    assert repr(store.load(path)) == repr(value)


def test_foreign_classes_are_plain_data_unless_trusted(path):
    arms = Arms({"lie": [handmade_effect()], 3: (handmade_scores(), np.float32(0.5))})
    store.save(arms, path)
    assert store.load(path, trusted=True) == arms
    assert store.load(path) == {"effects": arms.effects}


def test_one_changed_prompt_changes_one_line_and_the_checksum(path):
    before, effect = path.read_text().splitlines(), handmade_effect()
    store.save(replace(effect, records=(replace(effect.records[0], text="a\nb"), *effect.records[1:])), path)
    changed = [new for old, new in zip(before, path.read_text().splitlines(), strict=True) if old != new]
    assert [line.split(":")[0].strip() for line in changed] == ['"sha256"', '{"id"']


def test_loading_imports_nothing_foreign(path):
    write_node(path, {"x": 1, "$type": "tabnanny:check"})
    assert store.load(path) == {"x": 1}
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        "studylib.evidence.store:save",
        "studylib.evidence.store:Path",
        "studylib.gone:X",
        "Gate",
        "UnknownTag",
    ],
)
def test_only_a_matching_result_class_is_built(path, name):
    write_node(path, {"x": 1, "$type": name})
    with pytest.raises(store.UnreadableResult, match="does not fit"):
        store.load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-200], "damaged"),
        (lambda text: "[]", "not a studylib result"),
        (lambda text: text.replace('"answer": 0', '"answer": 1', 1), "checksum"),
        (lambda text: text.replace('"studylib": 2', '"studylib": 3'), "format 3.*Upgrade"),
    ],
)
def test_a_bad_file_is_named(path, spoil, message):
    path.write_text(spoil(path.read_text()))
    with pytest.raises(store.UnreadableResult, match=f"result.json.*{message}"):
        store.load(path)


def test_a_failed_write_loses_nothing(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    with pytest.raises(TypeError, match=r"result\['a'\]\[0\], a ndarray"):
        store.save({"a": [np.zeros(2)]}, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        store.save(handmade_scores(), path)
    assert store.load(path) == handmade_effect()
    assert list(path.parent.iterdir()) == [path]
