"""Random bfloat16 weights of Gemma-2-9B's shape, beside peers in float32 and in bfloat16. Needs `--device cuda`.

The peers are batched hook loops. The one for ablations resumes at the edited block, as nnsight's `.skip()` does,
and the one for the sweep keeps a key-value cache.
"""

import copy
import time
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers

import studylib as sl
from fixtures.tiny import tiny_tokenizer
from tests.benchmarks import peers
from tests.benchmarks.timing import Timing
from tests.benchmarks.workloads import Workload, create_chat_prompts, create_dictionary

LAYER, ROUNDS = 20, 3
SHAPE = {
    "vocab_size": 256_000,
    "hidden_size": 3584,
    "intermediate_size": 14336,
    "num_hidden_layers": 42,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m['role'] }} : {{ m['content'] }}<end_of_turn>"
    "{% endfor %}<start_of_turn>model :"
)
TARGETS = {"dense": (8, 1), "20 controls": (8, 1), "sweep": (5, 2), "generation": (2, 1)}  # float32, bfloat16


@cache
def create_subjects(device):
    """In bfloat16, and with the same values in float32. The tokenizer has one token a word or digit."""
    prompts = create_chat_prompts(8)
    words = (
        " ".join(f"{p.system} {p.text}" for p in prompts)
        .replace(".", " . ")
        .replace("?", " ? ")
        .replace(",", " , ")
    )
    tokenizer = tiny_tokenizer(
        [*words.split(), *map(str, range(100)), "Yes", "No", ":", "system", "user", "model"]
    )
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.Gemma2Config(**SHAPE)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    exact = copy.deepcopy(model).float()
    return sl.Subject(model, tokenizer), sl.Subject(exact, tokenizer)


def create_workload(job, subject):
    prompts = create_chat_prompts(180)
    if job == "sweep":
        donors = [replace(p, system=prompts[1].system) for p in prompts[:128:2]]
        return Workload(subject, prompts[:128:2], donors=donors, layers=tuple(range(subject.layers)))
    if job == "generation":
        return Workload(subject, prompts[:32])
    dictionary, features = create_dictionary(subject, prompts, LAYER)
    return Workload(subject, prompts, dictionary, features[: 11 if job == "dense" else 1])


def generate_with_studylib(work, vector):
    edit = sl.steer(LAYER, vector, positions=slice(None))
    effect = work.subject.generate(edit, work.prompts, lambda p, t: True, scope="both", controls=2)
    return np.array([record.edited_text for record in effect.records])


def generate_with_hooks(work, vector):
    inputs, model = peers.tokenize(work, work.prompts), work.subject.model
    for added in (0 * vector, vector.roll(1), vector.roll(2), vector):
        with peers.attach_hooks(
            model, (LAYER, partial(torch.add, other=added.to(model.device, model.dtype)))
        ):
            ids = model.generate(**inputs, do_sample=False, max_new_tokens=32)
    return np.array(work.subject.tokenizer.batch_decode(ids[:, -32:]))


def measure_seconds(function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@pytest.mark.parametrize("job", TARGETS)
def test_the_lead_over_the_peers(job, device, timings):
    if device == "cpu":
        pytest.skip("9 billion parameters need --device cuda, with 70 GB")
    half, exact = create_subjects(device)
    work, vector = (
        create_workload(job, half),
        torch.randn(half.width, generator=torch.Generator().manual_seed(0)),
    )
    ours, peer = {
        "dense": (Workload.run_studylib, peers.run_resumed),
        "20 controls": (partial(Workload.run_studylib, controls=20), partial(peers.run_resumed, controls=20)),
        "sweep": (Workload.run_studylib, peers.run_key_value_cache),
        "generation": (
            partial(generate_with_studylib, vector=vector),
            partial(generate_with_hooks, vector=vector),
        ),
    }[job]
    contenders = {
        "studylib": partial(ours, work),
        "peer, bfloat16": partial(peer, work),
        "peer, float32": partial(peer, replace(work, subject=exact)),
    }
    actual, rounded = contenders["studylib"](), contenders["peer, bfloat16"]()
    results = []
    seconds = {"peer, float32": measure_seconds(lambda: results.append(contenders["peer, float32"]()))}
    for name in ("studylib", "peer, bfloat16"):
        seconds[name] = np.median([measure_seconds(contenders[name]) for _ in range(ROUNDS)])
    timings[f"9B, {job}"] = {name: Timing(value) for name, value in seconds.items()}
    leads = [seconds[name] / seconds["studylib"] for name in ("peer, float32", "peer, bfloat16")]
    print(f"\n{job}: {seconds}, leads {np.round(leads, 2)}, targets {TARGETS[job]}")
    if job == "generation":
        assert (actual == results[0]).mean() > 0.9
    else:
        shifts = [margins[1:] - margins[0] for margins in (actual, rounded, results[0])]
        errors = [np.linalg.norm(x - shifts[2]) / np.linalg.norm(shifts[2]) for x in shifts[:2]]
        print(f"relative error of the margin shifts: studylib {errors[0]:.2g}, bfloat16 peer {errors[1]:.2g}")
        assert errors[0] < 0.02
    assert all(lead >= target for lead, target in zip(leads, TARGETS[job], strict=True)), leads
