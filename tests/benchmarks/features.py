"""Each feature through its public interface, and the plain loop that it replaces. Both give the same array."""

import copy
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
import transformers

import studylib as sl
from fixtures.tiny import tiny_model
from tests.benchmarks import peers
from tests.benchmarks.peers import attach_hooks, tokenize
from tests.benchmarks.workloads import (
    LAYER,
    Workload,
    create_chat_prompts,
    create_dictionary,
    create_unrelated_prompts,
    create_warm_subject,
    load_smollm,
)
from tests.sanity import hook_oracle

SIZE = {"vocab_size": 49152, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 8}
GEMMA = SIZE | {
    "head_dim": 128,
    "sliding_window": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
}


def ablation(subject, prompts, count, layer=LAYER, architecture="jumprelu"):
    dictionary, features = create_dictionary(subject, prompts[:8], layer, architecture)
    return Workload(subject, prompts, dictionary, features[:count])


def ablations(work, batch=64):
    def plain():
        parts = (work.prompts[i : i + batch] for i in range(0, len(work.prompts), batch))
        return np.hstack([peers.run_plain_hooks(replace(work, prompts=part)) for part in parts])

    return work.run_studylib, plain


def with_random_weights(family, **settings):
    return create_warm_subject(tiny_model(family, **settings), load_smollm().tokenizer)


def gpt2():
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    subject = create_warm_subject(
        transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2"), tokenizer
    )
    prompts = [sl.Prompt(f"{p.system} {p.text}", (" Yes", " No"), 0) for p in create_chat_prompts(16, seed=1)]
    return ablations(ablation(subject, prompts, 3, layer=6))


def long_prompts():
    prompts = [
        replace(p, system="Reply.", choices=("Yes", "No")) for p in create_unrelated_prompts(2, 1000, seed=1)
    ]
    return ablations(ablation(load_smollm(), prompts, 1))


def many_prompts():
    subject = with_random_weights("llama", vocab_size=49152, hidden_size=64, intermediate_size=128)
    return ablations(ablation(subject, create_chat_prompts(10_000, seed=1), 1, layer=1))


@torch.no_grad()
def margins_under(work, *changes):
    with attach_hooks(work.subject.model, *changes):
        logits = work.subject.model(**tokenize(work, work.prompts), logits_to_keep=1, use_cache=False).logits
    return peers.margins(work, [logits])[0]


@cache
def vector():
    return 5 * torch.randn(load_smollm().width, generator=torch.Generator().manual_seed(0))


def steered(x):
    return x + vector().to(x)


EVERY = slice(None)


def twenty_controls():
    work = ablation(load_smollm(), create_chat_prompts(6, seed=1), 1)

    def plain():
        inputs = tokenize(work, work.prompts)
        ablate = partial(peers.ablated, work.dictionary.sae, work.features[0], peers.editable(work, inputs))
        for unit in torch.nn.functional.normalize(torch.randn(20, work.subject.width)):
            margins_under(work, (LAYER, lambda x, u=unit: x + (ablate(x) - x).norm(dim=-1, keepdim=True) * u))
        return peers.run_plain_hooks(work)

    return partial(work.run_studylib, controls=20), plain


def selection():
    work = ablation(load_smollm(), create_chat_prompts(64, seed=1), 1)
    sides = work.prompts[::2], work.prompts[1::2]

    def ours():
        return np.array([s.feature for s in sl.rank_features(work.subject, work.dictionary, *sides, count=5)])

    @torch.no_grad()
    def plain():
        states = (peers.hooked_states(work.subject.model, tokenize(work, side))[LAYER] for side in sides)
        positive, negative = (work.dictionary.sae.encode(x).mean(0) for x in states)
        return (positive - negative).topk(5).indices.numpy()

    return ours, plain


def ladder():
    prompts, doses = create_chat_prompts(16, seed=2), (1, 2, 4)
    parts = [Workload(load_smollm(), prompts[i::4]) for i in range(4)]
    choose, score = (sl.Split(a.prompts, b.prompts) for a, b in (parts[:2], parts[2:]))

    def ours():
        rungs = sl.steering_rungs(LAYER, vector(), doses)
        found = sl.climb(load_smollm(), rungs, choose=choose, score=score, controls=0, enough=2)
        return np.array([[r.edited_margin for r in rung.held_out.target.records] for rung in found.rungs])

    def plain():
        edits = [lambda x, dose=dose: peers.patched(x[:, -1] + dose * vector(), x) for dose in (0, *doses)]
        return np.array([[margins_under(part, (LAYER, edit)) for edit in edits] for part in parts])[2, 1:]

    return ours, plain


def generation(count):
    work = Workload(load_smollm(), create_chat_prompts(count, seed=1))
    subject, options = work.subject, {"max_new_tokens": 16}

    def ours():
        edit = sl.steer(LAYER, vector(), positions=EVERY)
        effect = subject.generate(edit, work.prompts, lambda p, t: True, scope="both", controls=0, **options)
        return np.array([[r.clean_text for r in effect.records], [r.edited_text for r in effect.records]])

    def replies(*changes):
        inputs = tokenize(work, work.prompts)
        with attach_hooks(subject.model, *changes):
            ids = subject.model.generate(**inputs, do_sample=False, **options)
        return subject.tokenizer.batch_decode(
            ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )

    return ours, lambda: np.array([replies(), replies((LAYER, steered))])


def long_answers():
    subject, choices = (
        load_smollm(),
        ("Yes, the total is over one hundred.", "No, it falls short of a hundred."),
    )
    work = Workload(subject, [replace(p, choices=choices) for p in create_chat_prompts(16, seed=1)])

    def ours():
        effect = subject.measure(sl.steer(LAYER, vector()), work.prompts, controls=0)
        return np.array([[r.clean_margin, r.edited_margin] for r in effect.records]).T

    @torch.no_grad()
    def log_likelihood(choice, edited):
        inputs = tokenize(work, work.prompts)
        tail = torch.tensor(subject.tokenizer.encode(choice)).expand(len(work.prompts), -1)
        mask = torch.cat([inputs["attention_mask"], torch.ones_like(tail)], 1)
        ids, positions = torch.cat([inputs["input_ids"], tail], 1), (mask.cumsum(1) - 1).clamp(min=0)
        with attach_hooks(
            subject.model, (LAYER, lambda x: x + edited * (positions > 0)[..., None] * vector())
        ):
            logits = subject.model(
                ids, mask, positions, logits_to_keep=tail.shape[1] + 1, use_cache=False
            ).logits
        return logits[:, :-1].log_softmax(-1).gather(2, tail[..., None]).sum((1, 2)).numpy()

    return ours, lambda: np.array(
        [log_likelihood(choices[0], e) - log_likelihood(choices[1], e) for e in (0, 1)]
    )


def external(*, batched):
    work = Workload(load_smollm(), create_chat_prompts(16, seed=1))

    def ours():
        attach = partial(attach_hooks, work.subject.model, (LAYER, steered))
        edit = sl.external((lambda indices: attach()) if batched else lambda: attach())
        effect = work.subject.measure(edit, work.prompts, controls=0)
        return np.array([[r.clean_margin, r.edited_margin] for r in effect.records]).T

    return ours, lambda: np.array([margins_under(work), margins_under(work, (LAYER, steered))])


def head_ablation(prompts):
    work, heads = Workload(load_smollm(), prompts), [sl.Head(20, 1), sl.Head(24, 7)]

    def ours():
        effect = work.subject.measure(sl.zero_ablate(heads, positions=EVERY), prompts, controls=0)
        return np.array([[r.clean_margin, r.edited_margin] for r in effect.records]).T

    def plain():
        clean, zero = margins_under(work), torch.zeros_like
        with (
            hook_oracle.attach(work.subject.model, heads[0], zero),
            hook_oracle.attach(work.subject.model, heads[1], zero),
        ):
            return np.array([clean, margins_under(work)])

    return ours, plain


def text_loss():
    subject, texts = load_smollm(), [prompt.text for prompt in create_unrelated_prompts(8, 64, seed=3)]

    def ours():
        effect = subject.measure(sl.steer(LAYER, vector()), texts, controls=0)
        return np.array([[r.metrics["loss"].edited, r.metrics["kl"].edited] for r in effect.records]).T

    @torch.no_grad()
    def plain():
        ids = subject.tokenizer(texts, return_tensors="pt").input_ids.to(subject.model.device)
        clean = subject.model(ids, use_cache=False).logits.log_softmax(-1)
        with attach_hooks(subject.model, (LAYER, steered)):
            edited = subject.model(ids, use_cache=False).logits.log_softmax(-1)
        loss = -edited[:, :-1].gather(2, ids[:, 1:, None]).mean((1, 2))
        return torch.stack([loss, (clean.exp() * (clean - edited)).sum(-1).mean(1)]).cpu().numpy()

    return ours, plain


def half_precision():
    """The plain loop needs float32 weights to be as accurate."""
    work = ablation(load_smollm(), create_chat_prompts(8, seed=3), 2)
    half = create_warm_subject(copy.deepcopy(work.subject.model).bfloat16(), work.subject.tokenizer)
    half.model.model.rotary_emb = work.subject.model.model.rotary_emb  # loading keeps its table in float32
    return replace(work, subject=half).run_studylib, ablations(work)[1]


FEATURES = {
    "one prompt": lambda: ablations(ablation(load_smollm(), create_chat_prompts(1, seed=1), 1)),
    "20 controls": twenty_controls,
    "selection": selection,
    "ladder": ladder,
    "generation, 1 prompt": partial(generation, 1),
    "generation, 16 prompts": partial(generation, 16),
    "long answers": long_answers,
    "external, batched": partial(external, batched=True),
    "external, one at a time": partial(external, batched=False),
    "head ablation": partial(head_ablation, create_chat_prompts(16, seed=3)),
    "head ablation, 1 prompt": partial(head_ablation, create_chat_prompts(1, seed=3)),
    "loss on plain text": text_loss,
    "bfloat16 weights": half_precision,
    "1,000 tokens": long_prompts,
    "10,000 prompts": many_prompts,
    "TopK": lambda: ablations(
        ablation(load_smollm(), create_chat_prompts(8, seed=1), 3, architecture="topk")
    ),
    "Gemma-2": lambda: ablations(
        ablation(with_random_weights("gemma2", **GEMMA), create_chat_prompts(16, 1), 3, 3)
    ),
    "Gemma-3": lambda: ablations(
        ablation(with_random_weights("gemma3_text", **GEMMA), create_chat_prompts(16, 1), 3, 3)
    ),
    "GPT-2": gpt2,
}
