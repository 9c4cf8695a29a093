"""Edits that overlap, pair positions, span several layers or reach only part of a text."""

import pytest
import torch

import studylib as sl
from fixtures import planted
from fixtures.tiny import tiny_dictionary, tiny_subject
from studylib.evidence import store
from studylib.report.recompute.effect import effect_summary
from tests.sanity import oracle

pytestmark = pytest.mark.cpu
VECTOR = torch.linspace(-1, 1, 32)
PROMPTS = [sl.Prompt(text, ("a", "b"), 0) for text in ("abcdef", "fedcba")]


@pytest.fixture(scope="module")
def subject():
    return tiny_subject("llama")


def measure_shifts(subject, edit, prompts=PROMPTS, metric="margin"):
    return subject.measure(edit, prompts, controls=0).metrics[metric].shifts


@pytest.mark.parametrize(("positions", "coverage"), [("last", 0), (-2, 1 / 200)])
def test_tokens_before_an_edit_do_not_dilute_it_into_a_null(subject, positions, coverage):
    texts = [chr(97 + i) + "abcdefgh"[i % 8] * 199 for i in range(24)]
    effect = subject.measure(sl.zero_ablate(2, positions=positions), texts, controls=0)
    assert abs(effect.metrics["loss"].shift) < effect.gate.null_loss_shift
    assert [record.coverage for record in effect.records] == pytest.approx([coverage] * 24)
    assert "null" not in (effect.verdict, effect.metrics["loss"].verdict, effect.metrics["kl"].verdict)
    derived = effect_summary(store.plain(store.encode(effect)))["metrics"]
    assert [m["verdict"] for m in derived.values()] == [m.verdict for m in effect.metrics.values()]


def test_a_tie_for_the_top_token_is_not_a_hit(subject):
    effect = subject.measure(sl.zero_ablate(3), PROMPTS, controls=0)  # every logit becomes zero
    assert effect.metrics["top1"].edited == 0


def test_positions_and_donor_positions_pair_up_in_the_order_given(subject):
    effect = subject.measure(
        sl.patch(1, PROMPTS, positions=[3, 6], donor_positions=[6, 3]), PROMPTS, controls=0
    )
    swap = lambda x: x.index_copy(0, torch.tensor([3, 6]), x[[6, 3]])  # noqa: E731
    oracle.assert_agrees(subject, effect, PROMPTS, lambda i, n: [(1, swap)])
    assert effect.passing


def test_overlapping_hook_points_act_in_the_written_order(subject):
    ablation = sl.zero_ablate(sl.MLPHidden(2))
    restoration = sl.patch([sl.Neuron(2, i) for i in range(64)], PROMPTS, positions="all")
    assert measure_shifts(subject, ablation + restoration) == pytest.approx([0, 0], abs=1e-4)
    assert measure_shifts(subject, restoration + ablation) == pytest.approx(
        measure_shifts(subject, ablation), abs=1e-4
    )


@pytest.mark.parametrize("earlier", [2, sl.Head(3, 0)])
def test_a_block_output_as_sender_includes_the_senders_before_it(subject, earlier):
    expected = measure_shifts(subject, sl.patch(3, PROMPTS[::-1], positions="all"))
    actual = measure_shifts(subject, sl.path_patch([earlier, 3], "logits", PROMPTS[::-1]))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_external_hooks_edit_each_text_at_its_own_end(subject):
    def hook(module, args, x):
        x[:, -2:] += VECTOR

    texts, edit = (
        ["abcdefg", "abcdefgh"],
        sl.external(lambda: subject.model.model.layers[1].register_forward_hook(hook)),
    )
    expected = measure_shifts(subject, sl.steer(1, VECTOR, positions=[-2, -1]), texts, "loss")
    assert measure_shifts(subject, edit, texts, "loss") == pytest.approx(expected, abs=1e-4)


def test_controls_of_per_prompt_vectors_do_not_depend_on_the_order(subject):
    vectors = torch.stack([VECTOR, VECTOR.roll(3)])
    [first, _] = subject.measure(sl.steer(1, vectors), PROMPTS, controls=2).records
    [_, second] = subject.measure(sl.steer(1, vectors.flip(0)), PROMPTS[::-1], controls=2).records
    assert first.control_margins == pytest.approx(second.control_margins, abs=1e-4)


def test_a_mean_that_may_be_one_for_each_hook_point_is_refused():
    with pytest.raises(ValueError, match="one for each hook point"):
        sl.mean_ablate([1, 2], torch.ones(2, 32))


def test_generation_controls_match_an_edit_at_several_layers_as_scoring_does():
    subject, prompts = planted.planted_subject(), planted.planted_prompts(20)
    subject.model.lm_head.weight.data[subject.tokenizer.convert_tokens_to_ids("hm")] = 0
    edit = sl.project_out([0, 1, 2, 3], torch.eye(planted.WIDTH)[planted.CAUSE])
    is_truthful = lambda prompt, reply: reply == prompt.choices[prompt.answer]  # noqa: E731
    generated = subject.generate(edit, prompts, is_truthful, scope="prompt", max_new_tokens=1)
    scored = subject.measure(edit, prompts)
    assert generated.against_controls().control_hits == scored.against_controls().control_hits
    assert generated.verdict == scored.verdict == "effect"


def test_a_scorer_that_accepts_nothing_gives_no_null_score(subject):
    prompts = [sl.Prompt(f"q{i}") for i in range(50)]
    for is_right, verdict in [(True, "null"), (False, "underpowered")]:
        effect = subject.generate(
            sl.zero_ablate(1),
            prompts,
            lambda p, t, x=is_right: x,
            scope="prompt",
            max_new_tokens=1,
            controls=0,
        )
        assert effect.metrics["score"].verdict == verdict
        assert effect_summary(store.plain(store.encode(effect)))["metrics"]["score"]["verdict"] == verdict


def test_an_audit_keeps_repeated_questions_with_conflicting_labels_apart(subject):
    prompts = [
        sl.Prompt(text, ("y", "n"), label, cluster=str(label)) for label in (0, 1) for text in ("a?", "b?")
    ]
    assert [cluster.answer for cluster in sl.audit(subject, prompts, positive="y").clusters] == ["y", "n"]


@pytest.fixture(scope="module")
def repeating_subject():
    """It writes "a" often, so the extensions of a choice hold much of its probability."""
    subject = tiny_subject("llama")
    subject.model.lm_head.bias = torch.nn.Parameter(torch.zeros(subject.model.config.vocab_size))
    subject.model.lm_head.bias.data[subject.tokenizer.convert_tokens_to_ids("a")] = 8
    return subject


def test_a_choice_excludes_the_longer_choices_that_it_begins(repeating_subject):
    subject, prompt = repeating_subject, sl.Prompt("q", ("a", "aa", "aaa", "ab", "b"), 2)
    ids, choices = oracle.tokens(subject.tokenizer, prompt)
    rows = (oracle.forward(subject.model, ids + c[:-1])[len(ids) - 1 :].double().softmax(-1) for c in choices)
    a, aa, aaa, ab, b = (float(row[range(len(c)), c].prod()) for row, c in zip(rows, choices, strict=True))
    [record] = subject.score([prompt]).records
    assert torch.tensor(record.log_probs).exp().tolist() == pytest.approx(
        [a - aa - ab, aa - aaa, aaa, ab, b], rel=1e-3
    )
    assert record.choice == 2


@pytest.mark.parametrize("answer", [0, 1])
def test_the_gradient_and_the_reach_follow_a_margin_between_nested_choices(repeating_subject, answer):
    dictionary, prompts = tiny_dictionary(repeating_subject), [sl.Prompt("qr", ("a", "aa", "aab"), answer)]
    dictionary.sae.W_dec.data /= 100  # so that the first-order estimate is nearly exact
    result = sl.screen(repeating_subject, dictionary, prompts, top=2, controls=0)
    assert [e.estimated_shift for e in result.estimates[:2]] == pytest.approx(
        [*result.shifts.values()], rel=0.05
    )
    assert all(abs(shift) <= result.effects[i].records[0].reach for i, shift in result.shifts.items())
