"""The user's model is unchanged by interrupts and by concurrent calls, and oversized jobs are refused."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import studylib as sl
from fixtures.tiny import tiny_dictionary, tiny_model, tiny_prompts, tiny_subject, tiny_tokenizer
from tests.sanity import oracle

VECTOR = torch.linspace(-1, 1, 32)
PROMPTS = [sl.Prompt(prompt.text, ("a", "b"), 0) for prompt in tiny_prompts(2)]


def describe_model(model):
    modules = [
        (sorted(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]
    return modules, model.config._attn_implementation, oracle.forward(model, [5, 6, 7]).tolist()


def create_external(subject):
    mlp = oracle.blocks(subject.model)[1].mlp
    return sl.external(lambda indices: mlp.register_forward_hook(lambda module, args, x: x + VECTOR))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_2000_interrupts_at_random_moments_leave_the_model_unchanged():
    subject, rng = (
        sl.Subject(tiny_model("llama", num_hidden_layers=2).train(), tiny_tokenizer()),
        random.Random(0),
    )
    edits = [sl.steer(0, VECTOR), sl.zero_ablate(sl.Head(1, 1)), create_external(subject)]
    expected, before, durations = (
        subject.compare(edits, PROMPTS, controls=1),
        describe_model(subject.model),
        [],
    )
    for edit in edits:
        start = time.perf_counter()
        subject.measure(edit, PROMPTS, controls=1)
        durations.append(time.perf_counter() - start)
    handler, interrupt_count = signal.signal(signal.SIGALRM, signal.default_int_handler), 0
    try:
        while interrupt_count < 2000:
            index = rng.randrange(len(edits))
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, durations[index]))
                subject.measure(edits[index], PROMPTS, controls=1)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupt_count += 1
            assert describe_model(subject.model) == before, f"after {interrupt_count} interrupts"
    finally:
        signal.signal(signal.SIGALRM, handler)
        torch.set_grad_enabled(True)  # an interrupt inside torch.no_grad's own exit can skip it
    with ThreadPoolExecutor(1) as pool:  # another thread, so that a lock left held would show
        assert pool.submit(subject.compare, edits, PROMPTS, controls=1).result(timeout=60) == expected


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["llama", "gptj"])
def test_100_calls_from_two_threads_give_the_serial_results(family):
    subject = tiny_subject(family)
    edits = [
        sl.steer(0, VECTOR),
        sl.zero_ablate(sl.MLP(2)),
        create_external(subject),
        sl.patch(1, PROMPTS[::-1]),
        sl.steer(3, VECTOR),
    ]
    expected, before = (
        [subject.measure(edit, PROMPTS, controls=1) for edit in edits],
        describe_model(subject.model),
    )
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda edit: subject.measure(edit, PROMPTS, controls=1), edits * 20))
    assert actual == expected * 20
    assert describe_model(subject.model) == before


@pytest.mark.cpu
def test_the_logits_held_at_once_follow_batch_tokens_for_any_number_of_choices():
    prompts = [sl.Prompt("q", [f"{i:02d}abc" for i in range(40)], 7)]
    model, row_counts = tiny_model("llama", vocab_size=2**15), []
    expected = (
        sl.Subject(model, tiny_tokenizer()).measure(sl.steer(1, VECTOR), prompts, controls=1).records[0]
    )
    subject = sl.Subject(model, tiny_tokenizer(), batch_tokens=16)
    subject.describe()
    with model.lm_head.register_forward_hook(lambda module, args, logits: row_counts.append(logits.shape[1])):
        [record] = subject.measure(sl.steer(1, VECTOR), prompts, controls=1).records
    assert max(row_counts) == 8 < sum(row_counts) / 40
    assert (record.edited_margin, record.reach, *record.control_margins) == pytest.approx(
        (expected.edited_margin, expected.reach, *expected.control_margins), abs=1e-3
    )


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("edit_count", "controls", "message"),
    [
        (100_001, 0, "100,001 edits .* exceed"),
        (50_000, 10_000, "200,000,000 measurements"),
        (1, 10_001, "up to 10,000"),
    ],
)
def test_a_job_past_a_limit_is_refused(edit_count, controls, message):
    with pytest.raises(ValueError, match=message):
        tiny_subject("llama").compare([sl.steer(1, VECTOR)] * edit_count, PROMPTS, controls=controls)


@pytest.mark.cpu
def test_a_replaced_module_is_found_again():
    subject, edit = tiny_subject("llama"), sl.zero_ablate(sl.Neuron(1, 70))
    with pytest.raises(ValueError, match="neurons 0 to 63"):
        subject.measure(edit, PROMPTS)
    subject.model.model.layers[1].mlp = tiny_model("llama", intermediate_size=80).model.layers[1].mlp
    assert subject.measure(edit, PROMPTS, controls=0) == sl.Subject(subject.model, subject.tokenizer).measure(
        edit, PROMPTS, controls=0
    )


@pytest.mark.cpu
def test_a_model_on_the_plain_pass_says_so_once():
    subject = tiny_subject("mamba")
    with pytest.warns(UserWarning, match="MambaForCausalLM takes the slower plain pass") as warnings:
        assert subject.score(PROMPTS) == subject.score(PROMPTS)
    assert len(warnings) == 1


@pytest.mark.cpu
def test_a_hook_left_on_the_sae_changes_nothing():
    subject = tiny_subject("llama")
    dictionary = tiny_dictionary(subject)
    expected = subject.measure(sl.ablate(dictionary, range(20)), PROMPTS, controls=0)
    dictionary.sae.add_hook("hook_sae_acts_post", lambda activations, hook: 0 * activations)
    assert subject.measure(sl.ablate(dictionary, range(20)), PROMPTS, controls=0) == expected
    assert expected.passing


@pytest.mark.cpu
def test_a_global_hook_that_changes_the_model_is_refused():
    subject = tiny_subject("llama")
    hook = lambda module, args, x: x + 1 if isinstance(module, torch.nn.Linear) else None  # noqa: E731
    with (
        torch.nn.modules.module.register_module_forward_hook(hook),
        pytest.raises(sl.InvalidIntervention, match="already changes"),
    ):
        subject.score(PROMPTS)
