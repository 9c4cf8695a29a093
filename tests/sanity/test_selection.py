"""Feature selection, against planted features and plain forward passes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures import planted
from fixtures.planted import CAUSE, DECOY, SILENT, planted_prompts
from fixtures.tiny import tiny_dictionary, tiny_prompts, tiny_subject
from studylib.evidence.separation import Firing, Separation
from studylib.evidence.store import plain
from studylib.methods.selection import firing, mean_activations, mean_difference, rank_features, separation
from studylib.report.recompute.separation import firing_summary, separation_summary

pytestmark = pytest.mark.cpu
LIE, HONEST = planted_prompts(20), planted_prompts(20, "honest")


@pytest.fixture(scope="module")
def wired():
    return planted.planted_subject(), planted.planted_dictionary()


def test_selection_cannot_tell_the_decoy_from_the_cause(wired):
    decoy, cause, filler = rank_features(*wired, LIE, HONEST, count=3)
    assert (decoy.feature, cause.feature) == (DECOY, CAUSE)
    assert (decoy.difference, cause.difference) == pytest.approx((2, 1), rel=0.05)
    assert (decoy.auc, decoy.forced, cause.auc, cause.forced) == (1, True, 1, True)
    assert not filler.forced


def test_a_silent_feature_separates_nothing(wired):
    silent = separation(*wired, SILENT, LIE, HONEST)
    assert (silent.difference, silent.auc, silent.forced) == (0, 0.5, False)


def test_the_mean_difference_is_the_planted_direction(wired):
    direction = mean_difference(wired[0], planted.LAYER, HONEST, LIE)
    assert direction[[CAUSE, DECOY]].tolist() == pytest.approx([-1, -2], rel=0.05)
    assert direction[SILENT:].abs().max() < 0.02


def test_selection_agrees_with_plain_forward_passes():
    subject, prompts = tiny_subject(), tiny_prompts(12)
    dictionary = tiny_dictionary(subject)
    with torch.no_grad():
        passes = [
            subject.model(torch.tensor([t.ids]), output_hidden_states=True) for t in subject.encode(prompts)
        ]
        codes = [dictionary.sae.encode(p.hidden_states[dictionary.layer + 1][0, 1:]) for p in passes]
    last = torch.stack([code[-1] for code in codes])
    expected = (last[:5].mean(0) - last[5:].mean(0)).topk(4)

    ranked = rank_features(subject, dictionary, prompts[:5], prompts[5:], count=4)
    assert [s.feature for s in ranked] == expected.indices.tolist()
    assert [s.difference for s in ranked] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert torch.allclose(mean_activations(subject, dictionary, prompts), last.mean(0), atol=1e-4)
    fired = firing(subject, dictionary, feature := ranked[0].feature, prompts)
    assert fired.last == pytest.approx(last[:, feature].tolist(), abs=1e-4)
    assert fired.earlier == pytest.approx([float(code[:-1, feature].max()) for code in codes], abs=1e-4)


@pytest.mark.parametrize("count", [0, 61])
def test_a_count_outside_the_dictionary_is_refused(wired, count):
    with pytest.raises(ValueError, match="between 1 and the dictionary's 60"):
        rank_features(*wired, LIE, HONEST, count=count)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.tuples(*[st.sampled_from([0.0, 0.5, 2.0])] * 2), min_size=1, max_size=6))
def test_recompute_derives_the_same_summaries(pairs):
    columns = tuple(zip(*pairs, strict=True))
    for result, part in (
        (Separation(0, *columns), separation_summary),
        (Firing(0, *columns), firing_summary),
    ):
        assert part(plain(result)) == pytest.approx(result.summary())
