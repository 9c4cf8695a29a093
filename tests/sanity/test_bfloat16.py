"""On a real model in bfloat16, rounding alone moves logits. The gate must not take that for an edit."""

import numpy as np
import pytest

import studylib as sl

pytestmark = pytest.mark.small

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", (2, 14, 27)
PROMPTS = [
    sl.Prompt(f"Is {a} plus {b} more than 100?", ("Yes", "No"), int(a + b <= 100), system="Be brief.")
    for a, b in np.random.default_rng(0).integers(10, 99, (24, 2))
]


@pytest.fixture(scope="module")
def subject():
    return sl.Subject.load(MODEL, dtype="bfloat16", precision="native")


def records(subject, *shares):
    """Of random steering by these shares of the state's norm: at each layer, of all tokens and the last."""
    norms = subject.last_states(PROMPTS[:2], LAYERS).norm(dim=-1).mean(0).tolist()
    direction = np.random.default_rng(1).standard_normal(subject.width)
    edits = [
        sl.steer(layer, direction * share * norm / np.linalg.norm(direction), positions=positions)
        for layer, norm in zip(LAYERS, norms, strict=True)
        for share in shares
        for positions in ("all", "last")
    ]
    return [record for effect in subject.compare(edits, PROMPTS, controls=0) for record in effect.records]


def test_an_edit_too_small_to_matter_never_passes(subject, record_property):
    found = records(subject, 1e-5, 1e-4, 1e-3)
    exact = records(sl.Subject.load(MODEL, dtype="float32"), 1e-3)
    above_threshold = sum(record.logit_delta > subject.gate.threshold for record in found)
    record_property(
        "figures", (len(found), above_threshold, max(r.reach for r in found), max(r.reach for r in exact))
    )
    assert max(abs(r.edited_margin - r.clean_margin) for r in exact) < 0.01
    assert above_threshold > len(found) / 2, "a fixed threshold would not be fooled here either"
    assert {record.status for record in found} <= {"lost", "noise"}


def test_a_large_edit_always_passes(subject):
    assert {record.status for record in records(subject, 1.0)} <= {"weak", "strong"}
