"""Every public call gives on `--device` what it gives on the CPU in float32, with no network.

The subject under test has weights of each dtype. The reference has the same values as float32.
"""

import copy
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures.tiny import tiny_dictionary, tiny_model, tiny_prompts, tiny_tokenizer
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from studylib.engine import engine, reducer, scheduler
from studylib.models import precision
from tests.sanity import oracle

pytestmark = pytest.mark.thorough

VECTOR = torch.linspace(-1, 1, 32)
PROMPTS, DONORS = tiny_prompts(6), tiny_prompts(6, seed=1)
SHORT = [
    sl.Prompt(text, ("y", "n"), i % 2, cluster=text[0]) for i, text in enumerate(["abc", "abd", "bbd", "bca"])
]
ALIGNED = [sl.Prompt(letter + "bc", ("y", "n"), 0) for letter in "abcdefghijklmnop"]
HEAD = sl.Head(1, 2)


def flatten(*effects):
    return [
        value
        for record in (record for effect in effects for record in effect.records)
        for metric in record.metrics.values()
        for value in (
            record.edited_margin or 0,
            record.size,
            metric.edited,
            metric.direct or 0,
            *metric.controls,
        )
    ]


def measure(subject, edit, prompts=PROMPTS, **options):
    return flatten(subject.measure(edit, prompts, controls=2, **options))


def create_external(subject, *, batched):
    def create_hook():
        block = oracle.blocks(subject.model)[1]
        return block.mlp.register_forward_hook(lambda module, args, x: x + VECTOR.to(x))

    return sl.external((lambda indices: create_hook()) if batched else create_hook)


def compute_gate_logits(subject, dictionary):
    clean, edited = sl.LogitLens().logits(subject, subject.last_states(SHORT, range(4)))[:, 2:].unbind(1)
    return flatten(sl.gate_logits(clean, edited, [7, 8], 0, controls=[2 * clean]))


def compute_lens_margins(subject, dictionary):
    lenses = [
        sl.LogitLens(),
        sl.ContrastLens.fit(subject, SHORT, positive="y"),
        sl.JacobianLens.fit(subject, SHORT),
    ]
    return sl.lens_margins(subject, SHORT, lenses, positive="y")


def climb_ladder(subject, dictionary):
    rungs = sl.steering_rungs(1, sl.mean_difference(subject, 1, PROMPTS, DONORS), (1, 2))
    choose, score = (sl.Split(prompts[:3], prompts[3:]) for prompts in (PROMPTS, DONORS))
    return flatten(
        *(
            rung.held_out.target
            for rung in sl.climb(subject, rungs, choose=choose, score=score, controls=1).rungs
        )
    )


def create_pairs():
    return [
        (sl.Prompt(p.text, p.choices, 0, cluster=p.text), sl.Prompt(p.text[::-1] + "e", p.choices, 1))
        for p in SHORT
    ]


CALLS = {
    "score": lambda s, d: [p for record in s.score(PROMPTS).records for p in record.log_probs],
    "states": lambda s, d: s.last_states(PROMPTS, [0, sl.MLP(2), sl.Attention(3)]).tolist(),
    "show": lambda s, d: s.show(sl.steer(HEAD, VECTOR[:8], positions=[2, 3]), SHORT)[0].sizes,
    "steer": lambda s, d: measure(s, sl.steer([0, 2], VECTOR), metrics={"mean": lambda x, p: x.mean(-1)}),
    "steer each prompt": lambda s, d: measure(s, sl.steer(1, torch.outer(torch.arange(6.0), VECTOR) / 4)),
    "summed edits": lambda s, d: measure(
        s, sl.steer(1, VECTOR) + sl.project_out(1, VECTOR.abs(), positions=-2)
    ),
    "patch": lambda s, d: measure(s, sl.patch([HEAD, sl.MLP(2)], DONORS)),
    "zero_ablate": lambda s, d: measure(s, sl.zero_ablate([sl.Neuron(0, 1), sl.Attention(2)])),
    "mean_ablate": lambda s, d: measure(s, sl.mean_ablate(HEAD, SHORT), SHORT),
    "path_patch": lambda s, d: measure(
        s, sl.path_patch(HEAD, [sl.Key(2, 0), sl.Value(3, 1)], SHORT[::-1]), SHORT
    ),
    "plain text": lambda s, d: measure(s, sl.zero_ablate(HEAD), ["some text", "and more of it"]),
    "ablate": lambda s, d: measure(s, sl.ablate(d, range(8))),
    "toggle": lambda s, d: measure(s, sl.toggle(d, range(30), DONORS)),
    "health": lambda s, d: [fit.error for fit in sl.health(s, d, PROMPTS).fits.values()],
    "rank_features": lambda s, d: [x.feature for x in sl.rank_features(s, d, PROMPTS, DONORS, count=3)],
    "screen": lambda s, d: list(sl.screen(s, d, PROMPTS, top=2, controls=1).shifts.values()),
    "external": lambda s, d: measure(s, create_external(s, batched=False)),
    "batched external": lambda s, d: measure(s, create_external(s, batched=True), SHORT),
    "generate": lambda s, d: flatten(
        s.generate(
            sl.steer(HEAD, 9 * VECTOR[:8]),
            SHORT,
            lambda p, t: sum(map(ord, t)) / 7,
            scope="both",
            max_new_tokens=3,
            controls=2,
        )
    ),
    "generate from a patch": lambda s, d: flatten(
        s.generate(
            sl.patch(1, SHORT[::-1]),
            SHORT,
            lambda p, t: t < "a",
            scope="prompt",
            max_new_tokens=2,
            controls=1,
        )
    ),
    "measure_grid": lambda s, d: sl.measure_grid(s, SHORT, SHORT[::-1], over="heads").shifts,
    "verify_circuit": lambda s, d: flatten(
        sl.verify_circuit(s, [HEAD], ALIGNED, ALIGNED[::-1], metric="kl", controls=1)
        .knockouts["mean"]
        .complement
    ),
    "check_subspace": lambda s, d: flatten(
        sl.check_subspace(s, sl.MLPHidden(1), VECTOR.repeat(2), SHORT, SHORT[::-1], controls=0).row_space
    ),
    "gate_logits": compute_gate_logits,
    "lenses": compute_lens_margins,
    "climb": climb_ladder,
    "audit": lambda s, d: [
        record.margin
        for record in sl.audit(
            s, [sl.Prompt(p.text, p.choices, 0, cluster="c") for p in SHORT], positive="y"
        ).scores.records
    ],
    "transplant": lambda s, d: flatten(*sl.transplant(s, create_pairs(), controls=1).effects),
}


@pytest.fixture(scope="module", params=["float32", "bfloat16", "float16"])
def subjects(request, device):
    if (device, request.param) == ("cpu", "float32"):
        pytest.skip("this is the reference itself; pass --device")
    model = tiny_model("gemma2").to(getattr(torch, request.param))
    reference = sl.Subject(copy.deepcopy(model).float(), tiny_tokenizer())
    return sl.Subject(model.to(device), reference.tokenizer), reference, tiny_dictionary(reference)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_agrees_with_float32_on_the_cpu(subjects, name):
    subject, reference, dictionary = subjects
    expected = np.array(CALLS[name](reference, dictionary))
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(CALLS[name](subject, dictionary), expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def emulated_subject():
    model = tiny_model("llama").bfloat16()
    reference = sl.Subject(copy.deepcopy(model).float(), tiny_tokenizer())
    return sl.Subject(model, reference.tokenizer), reference, tiny_dictionary(reference)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_agrees_under_an_emulation_of_cuda(emulated_subject, name, monkeypatch):
    """Products are split as on tensor cores, and a batch fails on any tensor that names no device."""
    subject, reference, dictionary = emulated_subject
    expected, iterate = CALLS[name](reference, dictionary), scheduler._iterate

    def multiply(x, weight, onednn):
        return precision.compute_split_product(x, weight, lambda a, b: a.float() @ b.float())

    def call_with_wrong_default(work, *args):
        with torch.device("meta"):
            return work(*args)

    monkeypatch.setattr(precision, "multiply_upcast", multiply)
    subject.describe()
    monkeypatch.setattr(
        scheduler, "_iterate", lambda work, *args: iterate(partial(call_with_wrong_default, work), *args)
    )
    np.testing.assert_allclose(CALLS[name](subject, dictionary), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_images_agree_with_float32_on_the_cpu(family, device):
    prompts = [sl.Prompt(text, ("y", "n"), 0, image=tiny_image(i)) for i, text in enumerate(["a?", "ab?"])]
    reference = tiny_vision_subject(family)
    subject = sl.Subject(copy.deepcopy(reference.model.bfloat16()).to(device), reference.tokenizer)
    reference.model.float()
    with torch.backends.cudnn.flags(allow_tf32=False):
        actual, expected = (measure(s, sl.zero_ablate(HEAD), prompts) for s in (subject, reference))
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-3)


@contextmanager
def count_host_copies(device, monkeypatch):
    """On CUDA, every synchronisation; on the CPU, every call that would be one there."""
    calls = []
    with monkeypatch.context() as patch:
        if device == "cpu":
            for name in ("cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__"):
                method = getattr(torch.Tensor, name)
                patch.setattr(
                    torch.Tensor,
                    name,
                    lambda *args, m=method, **kwargs: calls.append(1) or m(*args, **kwargs),
                )
            yield calls
            return
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield calls
            finally:
                torch.cuda.set_sync_debug_mode("default")
        calls += [f"{warning.filename}:{warning.lineno}" for warning in caught]


@pytest.mark.parametrize("kind", ["steer", "patch", "ablate", "path_patch"])
def test_host_copies_do_not_grow_with_edits_controls_or_prompts(kind, device, monkeypatch):

    subject = sl.Subject(tiny_model("gemma2").bfloat16().to(device), tiny_tokenizer(), batch_tokens=10**5)
    dictionary, run_batches, counts = (
        tiny_dictionary(sl.Subject(tiny_model("gemma2"), subject.tokenizer)),
        engine.run_batches,
        [],
    )

    def count_in_batches(work, *args):
        def counted_work(*work_args):
            with count_host_copies(device, monkeypatch) as calls:
                result = work(*work_args)
            counts.append(calls)
            return result

        return run_batches(counted_work, *args)

    def count(edit_count, control_count, prompt_count):
        prompts, donors = tiny_prompts(prompt_count), tiny_prompts(prompt_count, seed=1)
        create_edit = {
            "steer": lambda i: sl.steer(1, VECTOR.roll(i)),
            "patch": lambda i: sl.patch(sl.Head(1, i), donors),
            "ablate": lambda i: sl.ablate(dictionary, range(i, i + 20)),
            "path_patch": lambda i: sl.path_patch(sl.Head(1, i), "logits", donors, positions="last"),
        }[kind]
        subject.compare([create_edit(i) for i in range(edit_count)], prompts, controls=control_count)
        return counts[-1]

    monkeypatch.setattr(reducer.HostTransfer, "immediate_devices", ())
    monkeypatch.setattr(engine, "run_batches", count_in_batches)
    small, large = count(1, 1, 2), count(4, 10, 8)
    assert small
    assert large == small
