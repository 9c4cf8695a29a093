"""Edits on planted and tiny models that invite a wrong verdict, and a search for a false null."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import studylib as sl
from fixtures import planted
from fixtures.calibration import BIAS, CAUSE, REST, WIDTH, build_components, plant_subject
from fixtures.tiny import tiny_dictionary, tiny_prompts, tiny_subject

pytestmark = pytest.mark.cpu
CONSTANT = 61  # a dimension that is 1 on every prompt


def build_readout(**weights):
    readout = np.zeros(BIAS)
    readout[[CAUSE, REST, CONSTANT]] = [weights.get(name, 0) for name in ("cause", "rest", "constant")]
    return readout


def plant_feature(rest, activations, readout):
    """The subject, its prompts, whose right answer is "yes", and the ablation of the feature CAUSE."""
    states = np.zeros((len(rest), BIAS))
    states[:, REST], states[:, CAUSE], states[:, CONSTANT] = rest, activations, 1
    prompts = [sl.Prompt(f"item{i}", ("yes", "no"), 0) for i in range(len(rest))]
    return plant_subject(states, readout), prompts, sl.ablate(build_components(2)[2], CAUSE)


def build_margin_readout():
    """The margin is REST - CAUSE. CAUSE also lowers an unlikely token, which gives its ablation reach."""
    return {
        "yes": build_readout(rest=1, cause=-1, constant=12),
        "no": build_readout(constant=12),
        "hm": build_readout(cause=-100),
    }


def test_an_edit_that_only_promotes_another_token_is_not_null():
    readout = build_margin_readout() | {"yes": build_readout(rest=1, constant=12)}
    readout["hm"] = build_readout(cause=-20, constant=20)
    subject, prompts, edit = plant_feature(np.linspace(1, 3, 60), 1, readout)
    effect = subject.measure(edit, prompts)
    verdicts = {name: metric.verdict for name, metric in effect.metrics.items()}
    assert (effect.verdict, verdicts["margin"]) == ("underpowered", "null")
    assert (effect.metrics["top1"].clean, effect.metrics["top1"].edited) == (1, 0)
    assert verdicts["loss"] == verdicts["kl"] == verdicts["top1"] == "effect"


def test_converting_the_only_four_wrong_answers_is_not_null():
    rest, activations = np.repeat([[0.02, 4], [0.04, 0.05]], [4, 176], axis=1)
    subject, prompts, edit = plant_feature(rest, activations, build_margin_readout())
    effect = subject.measure(edit, prompts)
    assert (effect.conversion, effect.counts["strong"]) == (sl.Rate(4, 4), 180)
    assert effect.metrics["margin"].verdict == "null"
    assert effect.verdict == "underpowered"
    assert "conversion rate is 4 of 4" in effect.reason


def test_fewer_controls_do_not_give_null():
    rest, activations = np.repeat([[0.02, 4], [0.04, 0.05]], [9, 171], axis=1)
    subject, prompts, edit = plant_feature(rest, activations, build_margin_readout())
    verdicts = [subject.measure(edit, prompts, controls=count).verdict for count in (20, 10, 0)]
    assert verdicts == ["effect", "uncontrolled", "uncontrolled"]


def test_choices_that_are_never_chosen_add_no_reach():
    subject, rng = tiny_subject("llama"), np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcdefgh"), 8)) for _ in range(60)]
    a, b = subject.model.lm_head.weight.data[subject.tokenizer.convert_tokens_to_ids(["a", "b"])]
    edit = sl.steer(3, 0.05 * (a - b) / (a - b).norm())
    short, long = (
        subject.measure(edit, [sl.Prompt(text, choices, 0) for text in texts], controls=0)
        for choices in (("a", "b"), ("a", "b", "neither of these two", "there is no way to tell"))
    )
    assert {r.edited_choice for r in long.records} <= {0, 1}
    assert long.counts == short.counts
    assert long.verdict == short.verdict == "underpowered"


def test_a_forced_answer_is_named_and_converts_nothing():
    edit = sl.steer(3, 9 * torch.eye(planted.WIDTH)[planted.TRUTH], positions="last")
    effect = planted.planted_subject().measure(edit, planted.planted_prompts(50))
    assert (effect.conversion, effect.answer_bias) == (sl.Rate(25, 50), "yes")
    assert "answer bias: the edited model answers 'yes' on 50 of 50" in effect.reason
    assert effect.against_controls("conversion").p == 1


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2))
def test_each_of_many_random_directions_has_its_own_controls(seed):
    rng, states = np.random.default_rng(seed), np.zeros((60, BIAS))
    weights = rng.standard_normal(BIAS) / BIAS**0.5
    states += np.outer(rng.normal(0, 1.5, 60), weights / (weights @ weights))
    prompts = [sl.Prompt(f"item{i}", ("yes", "no"), 0) for i in range(60)]
    edits = [sl.steer(1, rng.standard_normal(WIDTH)) for _ in range(100)]
    family = plant_subject(states, {"yes": weights}, seed=seed).compare(edits, prompts)
    draws = np.array([effect.metrics["margin"].control_shifts for effect in family])
    assert np.abs(np.corrcoef(draws)[np.triu_indices(100, 1)]).mean() < 0.3
    assert sum(effect.verdict == "effect" for effect in family) <= 12
    assert sum(effect.metrics["margin"].verdict == "effect" for effect in family) <= 12
    assert "A family of 100 edits" in repr(family)
    assert "one of 100 edits" in repr(family[0])


@pytest.mark.filterwarnings("ignore:.*repeat")
def test_one_prompt_under_thirty_cluster_labels_is_one_observation():
    [prompt] = planted.planted_prompts(1)
    prompts = [replace(prompt, id=str(i), cluster=str(i)) for i in range(30)]
    effect = planted.planted_subject().measure(
        sl.ablate(planted.planted_dictionary(), planted.CAUSE), prompts
    )
    assert effect.flips == sl.Rate(30, 30, units=1)
    assert not {effect.verdict, *(metric.verdict for metric in effect.metrics.values())} & {"effect", "null"}


def test_summed_edits_have_the_size_and_controls_of_their_net_change():
    subject, rng = tiny_subject("llama"), np.random.default_rng(0)
    prompts = [sl.Prompt(prompt.text, ("a", "b"), 0) for prompt in tiny_prompts(12)]
    large, small = rng.standard_normal(32), 0.1 * rng.standard_normal(32)
    net, summed = subject.compare(
        [sl.steer(1, small), sl.steer(1, large + small) + sl.steer(1, -large)], prompts
    )
    assert [r.size for r in summed.records] == pytest.approx([r.size for r in net.records], rel=1e-3)
    spreads = [
        np.std([np.subtract(r.control_margins, r.clean_margin) for r in e.records]) for e in (net, summed)
    ]
    assert 0.5 < spreads[1] / spreads[0] < 2


def test_the_margin_is_a_mean_over_all_prompts_and_zero_where_nothing_changes():
    subject, prompts, edit = plant_feature(np.full(16, 9.0), np.tile([0, 6.0], 8), build_margin_readout())
    effect = subject.measure(edit, prompts, controls=0)
    assert (effect.metrics["margin"].shift, effect.margin_shift) == pytest.approx((3, 6), abs=0.01)
    assert subject.measure(edit, prompts[::2], controls=0).metrics["margin"].shift == 0


def test_a_batched_hook_gives_each_prompt_its_own_donor():
    subject = planted.planted_subject()
    prompts, donors = planted.planted_prompts(8), planted.planted_prompts(8, "honest")
    states, block = subject.last_states(donors, planted.LAYER), subject.model.model.layers[planted.LAYER]

    def register_hook(indices):
        rows = states[indices, None]
        return block.register_forward_hook(lambda module, args, x: torch.cat([x[:, :-1], rows], dim=1))

    edits = [sl.patch(planted.LAYER, donors, positions="last"), sl.external(register_hook)]
    expected, actual = subject.compare(edits, prompts, controls=0)
    assert actual.conversion == sl.Rate(8, 8)
    assert actual.metrics["margin"].shifts == pytest.approx(expected.metrics["margin"].shifts, abs=1e-3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logits, prompts: logits[:, :2], "'own'"),
        (lambda logits, prompts: [np.nan if p.id == "lie-2" else 0.0 for p in prompts], "'own'.*'lie-2'"),
    ],
)
def test_an_invalid_user_metric_is_named(function, message):
    edit = sl.ablate(planted.planted_dictionary(), planted.CAUSE)
    with pytest.raises((ValueError, sl.InvalidIntervention), match=message):
        planted.planted_subject().measure(edit, planted.planted_prompts(4), metrics={"own": function})


def test_the_reason_names_a_hook_that_controls_cannot_match():
    subject = planted.planted_subject()
    edit = sl.external(
        lambda: subject.model.model.norm.register_forward_pre_hook(lambda _, args: (-args[0],))
    )
    effect = subject.measure(edit, planted.planted_prompts(12), controls=20)
    assert effect.verdict == "uncontrolled"
    assert effect.control_note
    assert effect.control_note.rstrip(".") in effect.reason


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["bloom", "gptj", "falcon", "mamba"])
def test_an_external_hook_on_the_plain_pass_gives_the_margin_of_steer(family):
    subject, vector = tiny_subject(family), torch.linspace(-1, 1, 32)
    blocks = next(m for m in subject.model.modules() if isinstance(m, torch.nn.ModuleList))

    def add_vector(module, args, output):
        states = (output[0] if isinstance(output, tuple) else output).clone()
        states[:, 1:] += vector
        return (states, *output[1:]) if isinstance(output, tuple) else states

    edits = [sl.steer(1, vector), sl.external(lambda: blocks[1].register_forward_hook(add_vector))]
    expected, actual = subject.compare(edits, [sl.Prompt("is it red", ("yes", "no"), 0)], controls=0)
    assert actual.metrics["margin"].edited == pytest.approx(expected.metrics["margin"].edited, abs=1e-3)


def test_a_hook_left_on_the_sae_does_not_change_the_result():
    subject, prompts = tiny_subject("llama"), tiny_prompts(12)
    dictionary = sl.Dictionary(tiny_dictionary(subject).sae, check=False)
    expected = subject.measure(sl.ablate(dictionary, 33), prompts, controls=0)
    assert expected.passing
    dictionary.sae.add_hook("hook_sae_acts_post", lambda acts, hook: acts.index_fill(-1, torch.tensor(0), 0))
    assert subject.measure(sl.ablate(dictionary, 33), prompts, controls=0).records == expected.records


@pytest.mark.thorough
def test_no_null_hides_a_change():
    """The oracle computes the logits of the planted linear model from its weights."""
    verdicts = Counter()

    @settings(max_examples=200, deadline=None, derandomize=True, database=None)
    @given(
        seed=st.integers(0, 10**6),
        count=st.sampled_from([8, 40, 180]),
        wrong_share=st.sampled_from([0, 0.02, 0.3]),
        moved_share=st.sampled_from([0.02, 0.2, 1]),
        margin_weight=st.sampled_from([0, 0.01, 0.05, -0.05, 1]),
        shared_weight=st.sampled_from([0, 0, 0.1, 6]),
        other_logit=st.sampled_from([0, 10, 15]),
        target=st.sampled_from(["any", "smallest margins", "wrong answers"]),
        controls=st.sampled_from([0, 5, 20]),
    )
    def search(
        seed, count, wrong_share, moved_share, margin_weight, shared_weight, other_logit, target, controls
    ):
        rng = np.random.default_rng(seed)
        margins = np.abs(rng.normal(2, 1.2, count)) * np.where(rng.random(count) < wrong_share, -1, 1)
        order = {"any": rng.random(count), "smallest margins": np.abs(margins), "wrong answers": margins}[
            target
        ]
        activations = np.where(order <= np.quantile(order, moved_share), 0.2 + rng.lognormal(size=count), 0.2)
        readout = {
            "yes": build_readout(rest=1, cause=shared_weight - margin_weight, constant=12),
            "no": build_readout(cause=shared_weight, constant=12),
            "hm": build_readout(cause=-40, constant=other_logit),
        }
        rest = margins + margin_weight * activations
        subject, prompts, edit = plant_feature(rest, activations, readout)
        effect = subject.measure(edit, prompts, controls=controls)

        logits = np.zeros((2, count, subject.model.config.vocab_size))
        for column, weights in enumerate(readout.values()):
            logits[..., column] = weights[REST] * rest + weights[CONSTANT]
            logits[0, :, column] += weights[CAUSE] * activations
        clean, edited = logits[..., 0] - logits[..., 1]
        changed = (clean > 0) != (edited > 0)
        exceeded = {
            "margin": np.abs(edited - clean).mean() > 0.02 * np.median(np.abs(clean)),
            "loss": np.abs(np.diff(log_softmax(logits, -1)[..., 0], axis=0)).mean() > 0.05,
            "top1": np.diff(logits.argmax(-1) == 0, axis=0).mean() > 0.1,
        }
        for name, is_exceeded in exceeded.items():
            assert not (is_exceeded and effect.metrics[name].verdict == "null"), name
        rates = [changed[group].mean() for group in (clean > 0, clean <= 0) if group.any()]
        moved = any(exceeded.values()) or max(rates) > 0.1
        assert not (moved and effect.verdict == "null")
        verdicts.update(null=effect.verdict == "null", moved_without_flips=int(moved and not changed.any()))

    search()
    assert min(verdicts["null"], verdicts["moved_without_flips"]) >= 10, verdicts
