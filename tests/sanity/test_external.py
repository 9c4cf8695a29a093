"""The gate over the user's own hooks, and over plain logits."""

from contextlib import contextmanager, nullcontext

import pytest
import torch

import studylib as sl
from fixtures import planted
from fixtures.planted import CAUSE, DECOY, planted_prompts
from fixtures.tiny import tiny_prompts, tiny_subject
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from tests.sanity import oracle

pytestmark = pytest.mark.cpu
VECTOR = torch.linspace(-1, 1, 32)
PROMPTS = tiny_prompts(4)
SHORT = [sl.Prompt(p.text, ("a", "b"), 0) for p in PROMPTS]


@pytest.fixture(scope="module")
def subject():
    return tiny_subject("gemma2")


def adding(module, rows=slice(1, None)):
    def hook(module, inputs, output):
        output[:, rows] += VECTOR

    return lambda: module.register_forward_hook(hook)


@pytest.mark.parametrize("layers", [[1], [0, 3]])
def test_hooks_get_the_records_of_the_same_built_in_edit(subject, layers):
    @contextmanager
    def hooks():
        handles = [adding(subject.model.model.layers[layer])() for layer in layers]
        yield
        for handle in handles:
            handle.remove()

    theirs, ours = subject.compare([sl.external(hooks), sl.steer(layers, VECTOR)], PROMPTS, controls=2)
    for a, b in zip(theirs.records, ours.records, strict=True):
        assert a.status == b.status
        assert (a.edited_margin, a.reach, a.size) == pytest.approx(
            (b.edited_margin, b.reach, b.size), abs=1e-3
        )
        assert None not in a.control_choices


def test_hooks_that_take_indices_run_in_batches_and_treat_each_prompt_as_its_own(subject):
    prompts = [sl.Prompt(text, ("a", "b"), 0) for text in ("abc", "de", "abd", "abe", "df")]
    vectors, batches = torch.outer(torch.arange(5.0), VECTOR), []

    def attach(indices):
        batches.append(indices)
        return subject.model.model.layers[1].register_forward_hook(lambda m, i, x: x + vectors[indices, None])

    theirs, ours = subject.compare(
        [sl.external(attach), sl.steer(1, vectors, positions=slice(None))], prompts, controls=0
    )
    assert batches == [[0, 2, 3], [3], [1, 4]]  # one prompt also runs alone
    assert [record.status for record in theirs.records] == [record.status for record in ours.records]
    for a, b in zip(theirs.records, ours.records, strict=True):
        assert (a.edited_margin, a.size, a.metrics["kl"].edited) == pytest.approx(
            (b.edited_margin, b.size, b.metrics["kl"].edited), abs=1e-3
        )


@pytest.mark.parametrize(
    "hook",
    [
        lambda m, i, x: (x[0].add_(VECTOR), None)[1],
        lambda m, i, x: x + torch.arange(len(x))[:, None, None] * VECTOR,
    ],
    ids=["first row only", "by row"],
)
def test_batched_hooks_that_depend_on_a_prompts_row_are_refused(subject, hook):
    edit = sl.external(lambda indices: subject.model.model.layers[1].register_forward_hook(hook))
    with pytest.raises(sl.InvalidIntervention, match="in a batch than alone"):
        subject.measure(edit, [sl.Prompt(text, ("a", "b"), 0) for text in ("ab", "cd")])


def test_a_hook_inside_a_block_is_seen_at_its_tokens(subject):
    edit = sl.external(adding(subject.model.model.layers[2].mlp, slice(3, 5)))
    assert [marked.edited for marked in subject.show(edit, SHORT)] == [[3, 4]] * 4
    assert all(record.passed for record in subject.measure(edit, SHORT, controls=0).records)


def test_a_context_that_does_nothing_is_exactly_silent(subject):
    effect = subject.measure(sl.external(nullcontext), PROMPTS)
    assert {(r.status, r.logit_delta) for r in effect.records} == {("silent", 0)}


@pytest.mark.parametrize(("dimension", "verdict"), [(CAUSE, "effect"), (DECOY, "null")])
def test_hooks_on_the_planted_model_get_the_right_verdict(dimension, verdict):
    subject = planted.planted_subject()
    block = subject.model.model.layers[planted.LAYER]
    zeroing = lambda module, inputs, x: x.index_fill(-1, torch.tensor([dimension]), 0)  # noqa: E731
    edit = sl.external(lambda: block.register_forward_hook(zeroing))
    assert subject.measure(edit, planted_prompts(32)).verdict == verdict


def test_a_standing_hook_may_be_switched_on_by_the_context(subject):
    on = []

    @contextmanager
    def switch():
        on.append(True)
        yield
        on.clear()

    with subject.model.model.layers[1].register_forward_hook(lambda m, i, x: x + VECTOR if on else x):
        assert subject.measure(sl.external(switch), SHORT, controls=0).verdict != "no-op"


def test_weights_that_are_left_changed_are_refused():
    subject = tiny_subject("llama")

    def damage():
        subject.model.model.layers[1].mlp.down_proj.weight.data *= 3
        return nullcontext()

    with pytest.raises(sl.InvalidIntervention, match="left the model changed"):
        subject.measure(sl.external(damage), SHORT)


def test_a_changed_weight_is_found_behind_a_hook():
    subject = tiny_subject("llama")

    def damage():
        subject.model.model.layers[3].mlp.down_proj.weight.data.zero_()
        return adding(subject.model.model.layers[1])()

    with pytest.raises(sl.InvalidIntervention, match="left the model changed"):
        subject.measure(sl.external(damage), SHORT)


def test_a_change_after_the_last_block_has_no_matched_control(subject):
    effect = subject.measure(sl.external(adding(subject.model.model.norm)), SHORT)
    assert (len(effect.passing), effect.controls) == (4, [])


def test_hooks_on_the_last_position_are_refused_where_that_is_inside_a_choice(subject):
    edit = sl.external(adding(subject.model.model.layers[1], -1))
    effect = subject.measure(edit, SHORT, controls=0)
    oracle.assert_agrees(subject, effect, SHORT, lambda i, n: [(1, oracle.add(VECTOR, -1))])
    with pytest.raises(sl.InvalidIntervention, match="from the end"):
        subject.measure(edit, PROMPTS)
    window = sl.external(adding(subject.model.model.layers[1], slice(-4, None)))
    with pytest.raises(sl.InvalidIntervention, match="from the end"):
        subject.measure(window, [sl.Prompt("a", ("xy", "zw"), 0)])


def test_hooks_that_fire_only_inside_a_choice_are_measured(subject):
    prompts = [sl.Prompt("a", ("xy", "zw"), 0)]
    rows = slice(len(subject.encode(prompts)[0].ids), None)
    effect = subject.measure(sl.external(adding(subject.model.model.layers[1], rows)), prompts, controls=0)
    oracle.assert_agrees(subject, effect, prompts, lambda i, n: [(1, oracle.add(VECTOR, rows))])
    assert effect.passing


def test_in_bfloat16_a_faint_hook_is_noise_and_a_large_one_passes():
    subject = tiny_subject("llama", precision="native")
    block = subject.model.bfloat16().model.layers[1]
    for scale, passed in [(1e-2, False), (30, True)]:
        hook = lambda m, i, x, scale=scale: x + (scale * VECTOR).to(x)  # noqa: E731
        effect = subject.measure(
            sl.external(lambda h=hook: block.register_forward_hook(h)), PROMPTS, controls=1
        )
        assert {record.passed for record in effect.records} == {passed}


def final_logits(subject, hooks=()):
    ids = (oracle.tokens(subject.tokenizer, prompt)[0] for prompt in SHORT)
    return torch.stack([oracle.forward(subject.model, row, hooks)[-1] for row in ids])


def test_plain_logits_get_the_records_of_the_engine(subject):
    clean, edited = final_logits(subject), final_logits(subject, [(1, oracle.add(VECTOR))])
    effect = sl.gate_logits(clean, edited, subject.tokenizer.convert_tokens_to_ids(["a", "b"]), 0)
    expected = subject.measure(sl.steer(1, VECTOR), SHORT, controls=0)
    for a, b in zip(effect.records, expected.records, strict=True):
        assert (a.status, a.edited_choice) == (b.status, b.edited_choice)
        for name in ("clean_margin", "edited_margin", "reach", "logit_delta", "mass"):
            assert getattr(a, name) == pytest.approx(getattr(b, name), abs=1e-3)


CLEAN = torch.randn(30, 50, generator=torch.Generator().manual_seed(0))


def test_plain_logits_with_controls_can_earn_effect():
    wrong = CLEAN[:, :2].argmin(1)
    edited = CLEAN + 9 * torch.nn.functional.one_hot(wrong, 50)
    controls = [CLEAN + 9 * torch.eye(50)[2 + i] for i in range(20)]
    assert sl.gate_logits(CLEAN, edited, [0, 1], wrong, controls=controls).verdict == "effect"
    assert sl.gate_logits(CLEAN, edited, [0, 1], wrong).verdict == "uncontrolled"
    assert sl.gate_logits(CLEAN, CLEAN, [0, 1], wrong).counts["silent"] == 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clean": CLEAN.bfloat16().float()}, "bfloat16 precision"),
        ({"clean": CLEAN.half(), "sham": CLEAN.half()}, "nothing of the noise"),
        ({"clean": CLEAN[None]}, "not padding"),
        ({"edited": CLEAN[1:]}, r"not \(30, 50\)"),
        ({"edited": CLEAN / 0}, "NaN"),
        ({"choices": [0, 50]}, "from 0 to 49"),
        ({"choices": [1, 1]}, "identical"),
        ({"answers": 2}, "index the 2 choices"),
        ({"clusters": ["a"]}, "1 clusters for 30"),
    ],
)
def test_bad_logits_are_refused(changes, message):
    with pytest.raises((ValueError, sl.InvalidIntervention), match=message):
        sl.gate_logits(**{"clean": CLEAN, "edited": CLEAN * 2, "choices": [0, 1], "answers": 0} | changes)


def test_a_hook_on_the_vision_encoder_is_seen():
    subject = tiny_vision_subject("gemma3")
    prompts = [sl.Prompt("a?", ("y", "n"), 0, image=tiny_image(0))]
    patches = subject.model.get_encoder(modality="image").embeddings
    edits = [sl.external(lambda: patches.register_forward_hook(lambda m, i, x: -x)), sl.external(nullcontext)]
    hooked, untouched = subject.compare(edits, prompts, controls=0)
    assert (hooked.records[0].passed, untouched.records[0].status) == (True, "silent")
