"""Half-precision weights give float32's results, with the same work."""

import copy

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures.tiny import tiny_model, tiny_prompts, tiny_tokenizer
from studylib.models import loading, precision
from tests.sanity import oracle

PROMPTS = tiny_prompts(6)


def count_tokens(subject, function):
    """The rows that one late MLP computes, and the result of `function`."""
    rows, blocks = [], oracle.blocks(subject.model)
    subject.describe()
    with blocks[-2].mlp.register_forward_hook(lambda module, args, output: rows.append(args[0].shape[1])):
        result = function(subject)
    return sum(rows), result


@pytest.mark.cpu
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.float16, 1e7)])
def test_the_split_product_is_as_exact_as_two_half_precision_terms_allow(dtype, scale):
    """Emulates the tensor cores: exact products of half-precision operands, accumulated in float32."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        scale * torch.randn(16, 512, generator=generator),
        torch.randn(64, 512, generator=generator).to(dtype),
    )

    def multiply(a, b):
        assert a.dtype == b.dtype == dtype
        return a.float() @ b.float()

    expected = x.double() @ weight.double().T
    error = precision.compute_split_product(x, weight, multiply) - expected
    assert error.norm() / expected.norm() < 2**-16


@pytest.mark.cpu
def test_the_weights_are_neither_converted_nor_copied_and_the_work_is_float32s():
    model = tiny_model("gemma2").bfloat16()
    pointers, edit = (
        [w.data_ptr() for w in model.parameters()],
        sl.steer(1, torch.linspace(-1, 1, 32) / 100, positions="last"),
    )
    subjects = [sl.Subject(m, tiny_tokenizer()) for m in (model, copy.deepcopy(model).float())]
    subjects.append(sl.Subject(model, tiny_tokenizer(), precision="native"))
    counts, effects = zip(
        *(count_tokens(s, lambda s: s.measure(edit, PROMPTS, controls=3)) for s in subjects), strict=True
    )
    assert counts[0] == counts[1] < counts[2] / 2
    assert effects[0].metrics["margin"].shifts == pytest.approx(effects[1].metrics["margin"].shifts, abs=1e-5)
    assert [e.verdict == "no-op" for e in effects] == [False, False, True]
    assert [(w.data_ptr(), w.dtype) for w in model.parameters()] == [(p, torch.bfloat16) for p in pointers]
    assert [s.describe()["precision"] for s in subjects] == ["float32", "float32", "native"]


@pytest.mark.cpu
def test_the_noise_floor_follows_the_measured_error_of_the_product(monkeypatch):
    def measure_noise():
        subject = sl.Subject(tiny_model("llama").bfloat16(), tiny_tokenizer())
        return subject.measure(sl.steer(1, torch.ones(32)), PROMPTS, controls=0).records[0].noise

    exact = measure_noise()
    monkeypatch.setattr(precision, "measure_product_error", lambda product, weight: 5e-5)
    assert measure_noise() > 10 * exact


@pytest.mark.cpu
def test_a_quantised_model_takes_its_native_path_and_says_so_once():
    model = tiny_model("llama").bfloat16()
    model.is_quantized = True
    subject = sl.Subject(model, tiny_tokenizer())
    with pytest.warns(UserWarning, match="native precision, because its weights are quantised") as warnings:
        scores = [subject.score(PROMPTS) for _ in range(2)]
    model.is_quantized = False
    assert len(warnings) == 1
    assert scores[0] == sl.Subject(model, subject.tokenizer, precision="native").score(PROMPTS)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("stored", "device", "free_bytes", "expected"),
    [
        (torch.bfloat16, "cuda", 10**12, torch.bfloat16),
        (torch.float16, "cuda:1", 10**12, torch.float16),
        (torch.float32, "cuda", 10**12, torch.float32),
        (torch.bfloat16, "cpu", 10**12, torch.float32),
        (torch.bfloat16, "cpu", 10**6, torch.bfloat16),
    ],
)
def test_a_checkpoint_keeps_its_dtype_on_a_gpu(stored, device, free_bytes, expected, monkeypatch):
    monkeypatch.setattr(loading, "get_free_memory", lambda device: free_bytes)
    assert loading.choose_dtype("model", stored, 10**9, device) == expected


@pytest.mark.cpu
def test_a_float32_checkpoint_that_does_not_fit_is_never_rounded(monkeypatch):
    monkeypatch.setattr(loading, "get_free_memory", lambda device: 2**30)
    with pytest.raises(MemoryError, match=r"needs 4\.0 GiB in float32, and 1\.0 GiB are free"):
        loading.choose_dtype("model", torch.float32, 2**32, "cpu")


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gpt2"])
def test_a_bfloat16_checkpoint_gives_the_same_margins_in_either_dtype(family, tmp_path):
    for part in (tiny_model(family, hidden_size=56).bfloat16(), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    half, exact = (sl.Subject.load(tmp_path, dtype=dtype).score(PROMPTS) for dtype in ("bfloat16", "float32"))
    assert [r.margin for r in half.records] == pytest.approx([r.margin for r in exact.records], abs=1e-4)


@pytest.mark.small
def test_smollm2_in_bfloat16_gives_the_shifts_and_statuses_of_float32(device):
    numbers = np.random.default_rng(0).integers(10, 99, (34, 2))
    prompts = [
        sl.Prompt(f"Is {a} plus {b} more than 100?", ("Yes", "No"), int(a + b <= 100), system="Be brief.")
        for a, b in numbers
    ]
    exact, half = (
        sl.Subject.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype, device=device)
        for dtype in ("float32", "bfloat16")
    )
    direction = np.random.default_rng(1).standard_normal(exact.width)
    direction *= float(exact.last_states(prompts[:2], 14).norm(dim=-1).mean()) / np.linalg.norm(direction)
    edits = [sl.steer(14, share * direction, positions="last") for share in (0.001, 0.01, 0.1)]
    (expected_count, expected), (count, actual) = (
        count_tokens(s, lambda s: s.compare(edits, prompts, controls=0)) for s in (exact, half)
    )
    shifts = np.array(
        [[effect.metrics["margin"].shifts for effect in effects] for effects in (actual, expected)]
    )
    errors = np.linalg.norm(shifts[0] - shifts[1], axis=1) / np.linalg.norm(shifts[1], axis=1)
    statuses = np.array(
        [[r.status for effect in effects for r in effect.records] for effects in (actual, expected)]
    )
    print(
        f"relative errors {errors}, equal statuses {(statuses[0] == statuses[1]).mean()}",
        count,
        expected_count,
    )
    assert errors.max() < 0.02
    assert (statuses[0] == statuses[1]).mean() >= 0.99
    assert count == expected_count
