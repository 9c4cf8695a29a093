"""The audit, the sweep, the lenses and the toggle find what was planted, and nothing where nothing was."""

import subprocess
import sys
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures.localisation.planted import Plant, planted_clusters
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from studylib.evidence.lens import LensReading, Spread
from studylib.evidence.sweep import get_reversal_rate
from studylib.methods.audit import audit, finding_clusters, flipped_pairs
from studylib.methods.lens import JacobianLens, read_lenses
from studylib.methods.localise import localise
from studylib.methods.toggle import split_pairs, toggle_feature
from studylib.methods.transplant import sweep
from studylib.plugin.study import Study
from studylib.report.recompute.localisation import summarize_lens
from tests.sanity import vision_oracle

cpu, thorough = pytest.mark.cpu, pytest.mark.thorough
PLANT, PROMPTS = Plant(layer=1, feature=20, layers=4), planted_clusters(48)
subject_of = cache(Plant.subject)


@cache
def localised(plant=PLANT):
    return localise(subject_of(plant), PROMPTS)


def pairs_of(plant=PLANT):
    return flipped_pairs(localised(plant).audit, PROMPTS)


@cpu
def test_the_audit_counts_the_planted_flips():
    result = localised().audit
    assert (result.flips.hits, result.flips.n) == (18, 48)
    assert (result.pair_flips.hits, result.pair_flips.n) == (18 * 3 * 2, 48 * 10)
    assert (result.accuracy.hits, result.accuracy.n) == (240 - 18 * 2, 240)
    assert result.positive_share == (120 + 18 * 2) / 240
    assert {(yes.choice, no.choice, yes.cluster == no.cluster) for yes, no in result.pairs} == {(0, 1, True)}
    assert [(a.id, a.answer, b.id, b.answer) for a, b in pairs_of()] == [
        (a.id, 0, b.id, 1) for a, b in result.pairs
    ]


@pytest.mark.parametrize(
    "plant",
    [
        pytest.param(PLANT, marks=cpu),
        *(pytest.param(Plant(*at), marks=thorough) for at in [(0, 0, 3), (2, 31, 5), (4, 13, 6)]),
    ],
    ids=str,
)
def test_the_planted_layer_and_feature_are_found(plant):
    found = localised(plant)
    assert (found.sweep.commit_layer, found.lens.commit_layer) == (plant.layer, plant.layer)
    assert found.sweep.controlled
    assert found.agree
    assert [found.sweep.reversed(i).value for i in range(plant.layers)] == [
        i >= plant.layer for i in range(plant.layers)
    ]
    assert found.logit_lens.commit_layer == plant.layers - 1
    toggled = toggle_feature(subject_of(plant), plant.dictionary(), pairs_of(plant))
    assert [s.feature for s in toggled.ranking[:2]] == [plant.feature, plant.decoy]
    assert toggled.reverses
    assert get_reversal_rate(*toggled.effect.records).value == 1


@thorough
def test_the_full_lens_finds_the_planted_layer():
    subject = subject_of(PLANT)
    [reading] = read_lenses(subject, PROMPTS, localised().audit, [JacobianLens.fit(subject, PROMPTS[:40])])
    assert reading.commit_layer == PLANT.layer


@cpu
def test_the_decoy_differs_on_every_pair_and_reverses_nothing():
    toggled = toggle_feature(subject_of(PLANT), PLANT.dictionary(), pairs_of(), feature=PLANT.decoy)
    assert toggled.ranking[1].auc == 1
    assert not toggled.reverses
    assert get_reversal_rate(*toggled.effect.records).hits == 0


@thorough
def test_a_feature_that_any_matched_feature_can_replace_is_no_finding():
    dictionary = PLANT.dictionary()
    dictionary.sae.W_dec.data[:] = dictionary.sae.W_dec.data[PLANT.feature].clone()
    toggled = toggle_feature(subject_of(PLANT), dictionary, pairs_of())
    assert get_reversal_rate(*toggled.effect.records).value == 1
    assert toggled.effect.verdict == "nonspecific"
    assert not toggled.reverses


@cpu
def test_too_few_flipped_pairs_name_no_layer():
    subject = subject_of(PLANT)
    few = localise(subject, PROMPTS[: 24 * 5], controls=0)
    assert few.sweep.reversed(PLANT.layer).value == 1
    assert (few.sweep.commit_layer, few.lens.commit_layer, few.agree) == (None, None, None)
    assert "too few flipped pairs to name a layer: 9 of the 10" in repr(few)
    assert sweep(subject, pairs_of()[:3] * 4, controls=0).commit_layer is None, "repeats are one cluster"
    none = localise(subject, PROMPTS[:5])
    assert "0 of the 10" in repr(none)
    assert none.curves() == none.sweep.curves() == []


@cpu
def test_the_rule_needs_a_layer_before_the_last_both_directions_the_gate_and_the_controls():
    swept = localised().sweep

    def spoiled(**fields):
        effects = [
            replace(e, records=tuple(replace(r, **fields) for r in e.records)) for e in swept.to_second
        ]
        return replace(swept, to_second=tuple(effects))

    assert replace(swept, to_first=swept.to_first[:2], to_second=swept.to_second[:2]).commit_layer is None
    assert spoiled(edited_choice=0).commit_layer is None
    assert spoiled(status="noise").commit_layer is None
    assert spoiled(control_choices=(1,) * 20).commit_layer is None
    assert replace(localised(), lens=localised().logit_lens).agree is False


@cpu
def test_pairs_that_do_not_flip_are_left_out_and_ids_and_order_of_choices_are_free():
    pairs = [(a, replace(b, choices=("no", "yes"), answer=0, id=a.id)) for a, b in pairs_of()]
    result = sweep(subject_of(PLANT), [(PROMPTS[0], replace(PROMPTS[1], answer=1)), *pairs], controls=0)
    assert (result.unflipped, result.cluster_count, result.commit_layer) == (1, 18, PLANT.layer)
    assert "too few controls" in repr(result)


@cpu
def test_bad_input_is_named():
    subject = subject_of(PLANT)
    for message, call in {
        "has no paraphrase": lambda: audit(subject, PROMPTS[:6]),
        "and no 'true'": lambda: audit(subject, PROMPTS, positive="true"),
        "different right answers": lambda: audit(subject, [PROMPTS[0], replace(PROMPTS[1], answer=1)]),
        "not the prompts that were audited": lambda: flipped_pairs(localised().audit, PROMPTS[::-1]),
        "Pair 0 is not flipped": lambda: sweep(subject, [(PROMPTS[0], PROMPTS[1])]),
        "needs at least two": lambda: toggle_feature(subject, PLANT.dictionary(), pairs_of()[:1]),
        "Use True or False": lambda: finding_clusters("a mass", [(None, "no")]),
        "must hold {question}": lambda: finding_clusters("a mass", [(None, True)], template="Yes or no?"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@thorough
def test_a_finding_is_localised_on_images_that_are_each_encoded_once():
    subject = tiny_vision_subject("gemma3")
    cases = [(tiny_image(i), i == 0) for i in range(3)]
    prompts = finding_clusters("a mass", cases, choices=("Yes", "No"), template="{question} Y/N")
    assert (len(prompts), prompts[0].text, prompts[0].answer, prompts[-1].answer) == (
        147,
        "Is there a mass? Y/N",
        0,
        1,
    )
    # The patch embedding is the only convolution. A hook on it would make each call verify the cache.
    with mock.patch("torch.nn.functional.conv2d", wraps=torch.nn.functional.conv2d) as conv2d:
        found = localise(subject, [replace(p, choices=("Yes", "Not")) for p in prompts], controls=1)
    assert found.sweep.to_first
    assert conv2d.call_count == 3
    expected = vision_oracle.margin(subject, replace(prompts[100], choices=("Yes", "Not")))
    assert found.audit.scores.records[100].margin == pytest.approx(expected, abs=1e-3)
    choose, score = split_pairs(subject, [(prompt, prompt) for prompt in prompts[::10]])
    assert not {id(a.image) for a, _ in choose} & {id(a.image) for a, _ in score}


@cpu
@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(*[st.sampled_from([0.0, 4e-4, 2e-3, 1.0, 2.0, 5.0])] * 3), min_size=2, max_size=2),
    st.integers(9, 10),
)
def test_both_implementations_of_the_lens_rule_agree(sides, count):
    spreads = tuple(Spread("c", bool(i), side) for i, side in enumerate(sides) for _ in range(count))
    assert LensReading("lens", spreads).summary() == summarize_lens({"spreads": list(map(vars, spreads))})


@thorough
def test_recompute_derives_every_number_and_notices_a_false_one(tmp_path):
    study, subject = Study(tmp_path), subject_of(PLANT)
    assert study.keep("found", localised).sweep.commit_layer == PLANT.layer
    study.keep("none", lambda: localise(subject, PROMPTS[:5]))
    study.keep("toggle", lambda: toggle_feature(subject, PLANT.dictionary(), pairs_of()))
    command = [sys.executable, "-I", "-S", tmp_path / "recompute.py"]
    assert "0 mismatches in 3 results" in subprocess.run(command, capture_output=True, text=True).stdout
    path = tmp_path / "records" / "found.json"
    path.write_text(path.read_text().replace('"commit_layer": 1', '"commit_layer": 2', 1))
    assert "commit_layer is stated as 2" in subprocess.run(command, capture_output=True, text=True).stdout
