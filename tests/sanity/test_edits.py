"""Each kind of edit against plain hooks, and the errors that bad input gets."""

import pytest
import torch

import studylib as sl
from fixtures.tiny import blank_sae, tiny_dictionary, tiny_prompts, tiny_subject
from tests.sanity import oracle

pytestmark = pytest.mark.cpu
VECTOR = torch.linspace(-1, 2, 32)
UNIT = VECTOR / VECTOR.norm()
PROMPTS = tiny_prompts(3)


@pytest.fixture(scope="module")
def subject():
    return tiny_subject("gemma2")


def after_bos(change):
    return lambda x: torch.cat([x[:1], change(x[1:])])


CASES = {
    "project out": (
        sl.project_out([0, 2], VECTOR),
        lambda i, n: [(layer, after_bos(lambda x: x - torch.outer(x @ UNIT, UNIT))) for layer in (0, 2)],
    ),
    "mean": (
        sl.mean_ablate(1, torch.stack([VECTOR, 3 * VECTOR])),
        lambda i, n: [(1, after_bos(lambda x: (2 * VECTOR).expand_as(x)))],
    ),
    "positions by prompt": (
        sl.steer(1, VECTOR, positions=[[2], [3, 5], [4]]),
        lambda i, n: [(1, oracle.add(VECTOR, [[2], [3, 5], [4]][i]))],
    ),
    "sum": (
        sl.steer(2, VECTOR, positions="last") + sl.steer(0, -VECTOR),
        lambda i, n: [(2, oracle.add(VECTOR, n - 1)), (0, oracle.add(-VECTOR))],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_edit_agrees_with_plain_hooks(subject, case):
    edit, hooks = CASES[case]
    oracle.assert_agrees(subject, subject.measure(edit, PROMPTS, controls=0), PROMPTS, hooks)


def test_a_span_is_patched_from_another_text_in_the_donor(subject):
    prompts, donors = ([sl.Prompt(text, ("a", "b"), 0)] for text in ("a cat sat", "the dog ran"))
    edit = sl.patch(1, donors, positions=sl.span(["cat"]), donor_positions=sl.span(["dog"]))
    taken = oracle.states(subject.model, oracle.tokens(subject.tokenizer, donors[0])[0], 1)[6:9]
    hooks = [(1, lambda x: x.index_copy(0, torch.arange(4, 7), taken))]
    oracle.assert_agrees(subject, subject.measure(edit, prompts, controls=0), prompts, lambda i, n: hooks)
    with pytest.raises(ValueError, match=r"In the donors .*'cat' does not occur in prompt '0'"):
        subject.measure(sl.patch(1, donors, positions=sl.span("cat")), prompts)


def test_positions_may_be_a_tensor(subject):
    edits = [sl.steer(1, VECTOR, positions=kind([2, 4])) for kind in (list, torch.tensor)]
    listed, given = (subject.measure(edit, PROMPTS, controls=0) for edit in edits)
    assert listed == given
    mask = torch.isin(torch.arange(len(subject.encode(PROMPTS)[0].ids)), torch.tensor([2, 4]))
    assert subject.show(sl.steer(1, VECTOR, positions=mask.nonzero()[:, 0]), PROMPTS[:1])[0].edited == [2, 4]


def test_show_marks_the_tokens_of_a_span(subject):
    [marked] = subject.show(sl.steer(1, VECTOR, positions=sl.span("cat")), [sl.Prompt("a cat sat")])
    assert repr(marked) == "<bos><start_of_turn>a [[c]][[a]][[t]] sat<end_of_turn><start_of_turn>"
    assert max(marked.sizes) == pytest.approx(float(VECTOR.norm()))


def test_show_marks_only_the_tokens_on_which_a_feature_fires(subject):
    dictionary = tiny_dictionary(subject)
    states = oracle.states(subject.model, oracle.tokens(subject.tokenizer, PROMPTS[0])[0], 1)
    firing = dictionary.sae.encode(states) > 0
    feature = int((firing.sum(0) - 5).abs().argmin())
    expected = [i for i in firing[:, feature].nonzero()[:, 0].tolist() if i]
    assert subject.show(sl.ablate(dictionary, feature), PROMPTS)[0].edited == expected != []


def state_of(model):
    return [
        (
            name,
            module.training,
            sorted(vars(module)),
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
        )
        for name, module in model.named_modules()
    ] + [model.config._attn_implementation, *(w.sum().item() for w in model.parameters())]


STEER = sl.steer(1, VECTOR)
BAD = {
    "Unknown layer 4": lambda s: s.measure(sl.steer(4, VECTOR), PROMPTS),
    "Unknown layer -1": lambda s: s.measure(sl.steer(-1, VECTOR), PROMPTS),
    "Unknown feature 8": lambda s: sl.ablate(sl.Dictionary(blank_sae(32, 8, 1)), 8),
    "width 16": lambda s: s.measure(sl.ablate(sl.Dictionary(blank_sae(16, 8, 1)), 0), PROMPTS),
    "width 32": lambda s: s.measure(sl.steer(1, VECTOR[:5]), PROMPTS),
    "identical choices": lambda s: sl.Prompt("q", ("a", " a"), 0),
    "needs an answer": lambda s: sl.Prompt("q", ("a", "b")),
    "has no choices": lambda s: s.measure(STEER, [sl.Prompt("q"), *PROMPTS]),
    "no prompts": lambda s: s.measure(STEER, []),
    "context of 1024": lambda s: s.measure(STEER, [sl.Prompt("q" * 1024, ("a", "b"), 0)]),
    "holds NaN": lambda s: sl.steer(1, VECTOR * torch.nan),
    "gives NaN": lambda s: s.measure(sl.steer(1, VECTOR * 1e38), PROMPTS),
    "2 donors for 3": lambda s: s.measure(sl.patch(1, PROMPTS[:2]), PROMPTS),
    "no position 99": lambda s: s.measure(sl.steer(1, VECTOR, positions=99), PROMPTS),
    "does not occur": lambda s: s.measure(sl.steer(1, VECTOR, positions=sl.span("zebra")), PROMPTS),
    "Unknown rate": lambda s: s.measure(STEER, PROMPTS, controls=0).against_controls("conversions"),
    "controls must be": lambda s: s.measure(STEER, PROMPTS, controls=-1),
    "Each needs its own": lambda s: s.score([sl.Prompt("q", ("a", "b"), 0, id="x")] * 2),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(subject, cause):
    subject.describe()
    before = state_of(subject.model.train())
    try:
        with pytest.raises((ValueError, sl.InvalidIntervention), match=cause):
            BAD[cause](subject)
        assert state_of(subject.model) == before
    finally:
        subject.model.eval()


def test_running_out_of_memory_halves_the_batch(subject):
    prompts, refused = tiny_prompts(12), []

    def scarce(module, args):
        if args[0].numel() > 80:
            refused.append(args[0].numel())
            raise torch.OutOfMemoryError

    expected = subject.measure(STEER, prompts, controls=0)
    with subject.model.get_input_embeddings().register_forward_pre_hook(scarce):
        found = subject.measure(STEER, prompts, controls=0)
    assert refused
    margins = [[r.edited_margin for r in effect.records] for effect in (found, expected)]
    assert margins[0] == pytest.approx(margins[1], abs=1e-4)
