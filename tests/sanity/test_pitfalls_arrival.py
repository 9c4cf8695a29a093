"""Pitfalls 1 to 13. Each commits the mistake, and shows what a threshold makes of it."""

from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch

import studylib as sl
from fixtures.tiny import tiny_dictionary, tiny_subject
from tests.sanity import oracle

VECTOR = torch.linspace(-1, 1, 32)
PROMPTS = [sl.Prompt(text, ("a", "b"), 0) for text in ("abc", "bca", "cab")]
SILENT = 127  # the tiny dictionary's last feature never fires


@pytest.fixture
def subject():
    return tiny_subject("llama")


def block(subject, layer=1):
    return subject.model.model.layers[layer]


def hooking(module, hook):
    return lambda: module.register_forward_hook(hook)


def add(module, inputs, output):
    return output + VECTOR.to(output)


@torch.no_grad()
def moved(subject, make_context, model=None):
    """By prompt, whether the largest logit change in one plain batch exceeds the threshold."""
    model, ids = (
        subject.model if model is None else model,
        torch.tensor([t.ids for t in subject.encode(PROMPTS)]),
    )
    clean = model(ids, use_cache=False).logits[:, -1]
    with make_context():
        return ((model(ids, use_cache=False).logits[:, -1] - clean).abs().amax(-1) > 1e-3).tolist()


def assert_no_op(subject, edit, cause):
    effect = subject.measure(edit, PROMPTS, controls=0)
    assert effect.verdict == "no-op"
    with pytest.raises(sl.InvalidIntervention, match=cause):
        _ = effect.flips


def assert_arrives(subject, hooks, rows=slice(None)):
    effect = subject.measure(sl.external(hooks), PROMPTS, controls=0)
    assert len(effect.passing) == len(PROMPTS)
    oracle.assert_agrees(subject, effect, PROMPTS, lambda i, n: [(1, oracle.add(VECTOR, rows))])


@pytest.mark.cpu
def test_01_a_hook_on_a_module_that_never_runs(subject):
    hooks = hooking(subject.model.model.layers, add)
    assert not any(moved(subject, hooks))
    assert_no_op(subject, sl.external(hooks), "hook's site")


@pytest.mark.cpu
def test_02_a_hook_whose_result_is_dropped(subject):
    hooks = hooking(block(subject), lambda *args: (add(*args), None)[1])
    assert not any(moved(subject, hooks))
    assert_no_op(subject, sl.external(hooks), "nothing to change")


@pytest.mark.cpu
def test_03_an_error_term_that_cancels_the_edit(subject):
    dictionary = tiny_dictionary(subject)

    def cancelling(module, inputs, x):
        edited = dictionary.sae.decode(dictionary.sae.encode(x) * (torch.arange(128) > 20))
        return edited + (x - edited)

    hooks = hooking(block(subject), cancelling)
    assert not any(moved(subject, hooks))
    assert_no_op(subject, sl.external(hooks), "noise floor")
    assert subject.measure(sl.ablate(dictionary, range(21)), PROMPTS, controls=0).passing


@pytest.mark.thorough
def test_04_a_compiled_model_that_ignores_a_late_hook(subject):
    compiled, hooks = torch.compile(subject.model, backend="eager"), hooking(block(subject), add)
    assert not any(moved(subject, hooks, compiled))
    effect = sl.Subject(compiled, subject.tokenizer).measure(sl.external(hooks), PROMPTS, controls=0)
    oracle.assert_agrees(subject, effect, PROMPTS, lambda i, n: [(1, oracle.add(VECTOR, slice(None)))])


@pytest.mark.cpu
def test_05_other_code_that_removes_the_hook_partway(subject):
    def reset(*_):
        block(subject)._forward_hooks.clear()

    hooks = hooking(block(subject), add)
    with subject.model.register_forward_hook(reset):
        assert all(moved(subject, hooks))  # a probe at the start passes
        assert_arrives(subject, hooks)


@pytest.mark.cpu
def test_06_an_index_for_tuples_that_edits_one_prompt(subject):
    def first_only(module, inputs, output):
        output[0].add_(VECTOR)

    hooks = hooking(block(subject), first_only)
    assert moved(subject, hooks) == [True, False, False]
    assert_arrives(subject, hooks)


@pytest.mark.cpu
def test_07_a_feature_that_is_silent_at_the_edited_position(subject):
    dictionary = tiny_dictionary(subject)
    states = torch.stack([x for _, x in subject.states(PROMPTS, 1, "all")])
    firing = dictionary.encode(states) > 0
    feature = int((firing[:, :-1].any(1).all(0) & ~firing[:, -1].any(0)).nonzero()[0])

    def last_only(module, inputs, x):
        x[:, -1] -= dictionary.encode(x[:, -1], feature) @ dictionary.directions([feature])

    assert not any(moved(subject, hooking(block(subject), last_only)))
    assert_no_op(subject, sl.ablate(dictionary, feature, positions="last"), "where the feature fires")
    assert subject.measure(sl.ablate(dictionary, feature), PROMPTS, controls=0).passing


@pytest.mark.cpu
def test_08_an_edit_that_half_precision_rounds_away():
    subject = tiny_subject("llama", precision="native")
    subject.model.bfloat16()
    assert not any(moved(subject, hooking(block(subject), lambda m, i, x: x + (1e-9 * VECTOR).to(x))))
    assert_no_op(subject, sl.steer(1, 1e-9 * VECTOR), "rounding")


@pytest.mark.cpu
def test_09_an_edit_too_late_to_reach_the_answer(subject):
    def early_token(module, inputs, x):
        x[:, 2] += VECTOR

    assert not any(moved(subject, hooking(block(subject, 3), early_token)))
    assert_no_op(subject, sl.steer(3, VECTOR, positions=2), "earlier layer")


@pytest.mark.cpu
def test_10_rounding_noise_that_passes_a_threshold():
    subject = tiny_subject("llama", precision="native")
    subject.model.bfloat16()
    assert all(moved(subject, hooking(block(subject), lambda m, i, x: x + (3e-3 * VECTOR).to(x))))
    assert_no_op(subject, sl.steer(1, 3e-3 * VECTOR), "noise floor")


@pytest.mark.cpu
def test_11_a_reconstruction_that_replaces_the_residual(subject):
    dictionary = tiny_dictionary(subject)
    assert all(moved(subject, hooking(block(subject), lambda m, i, x: dictionary.sae(x))))
    assert_no_op(subject, sl.ablate(dictionary, SILENT), "nothing to change")


@pytest.mark.cpu
def test_12_a_shift_of_all_logits(subject):
    hooks = hooking(subject.model.lm_head, lambda m, i, logits: logits + 5)
    assert all(moved(subject, hooks))
    assert_no_op(subject, sl.external(hooks), "noise floor")


@pytest.mark.cpu
def test_13_an_edit_that_overflows(subject):
    hooks = hooking(subject.model.lm_head, lambda m, i, logits: logits + torch.inf)
    assert all(moved(subject, hooks))
    for edit in (sl.external(hooks), sl.steer(1, 1e38 * VECTOR)):
        with pytest.raises(sl.InvalidIntervention, match="NaN or infinity"):
            subject.measure(edit, PROMPTS)


@pytest.mark.cpu
def test_a_change_that_the_next_block_never_receives_raises(subject):
    @contextmanager
    def undone():
        kept = []
        with ExitStack() as stack:
            stack.enter_context(block(subject).register_forward_hook(lambda m, i, x: kept.append(x) or x + 1))
            stack.enter_context(block(subject, 2).register_forward_pre_hook(lambda m, args: (kept.pop(),)))
            yield

    with pytest.raises(sl.InvalidIntervention, match="The edit was lost"):
        subject.measure(sl.external(undone), PROMPTS)
    assert subject.measure(sl.external(nullcontext), PROMPTS).verdict == "no-op"
