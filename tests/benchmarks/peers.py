"""The workloads as a skilled user of each other tool would write them.

All run the prompts as one batch, keep only the last position's logits and, sae-lens apart, encode only the
feature that they ablate. Models are loaded once, outside the timing.
"""

from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch

from fixtures.device import get_device
from tests.benchmarks.workloads import MODEL
from tests.sanity.oracle import blocks


def tokenize(work, prompts):
    """Padded on the left, so that the last column is each prompt's last token."""
    tokenizer, texts = work.subject.tokenizer, [prompt.text for prompt in prompts]
    if tokenizer.chat_template:
        chats = [
            [{"role": "system", "content": p.system}, {"role": "user", "content": p.text}] for p in prompts
        ]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    batch = tokenizer(
        texts,
        padding=True,
        padding_side="left",
        add_special_tokens=not tokenizer.chat_template,
        return_tensors="pt",
    ).to(work.subject.model.device)
    return {
        "input_ids": batch.input_ids,
        "attention_mask": batch.attention_mask,
        "position_ids": (batch.attention_mask.cumsum(1) - 1).clamp(min=0),
    }


def margins(work, logits):
    right, wrong = (
        work.subject.tokenizer.encode(c, add_special_tokens=False)[0] for c in work.prompts[0].choices
    )
    return torch.stack([rows[:, -1, right].float() - rows[:, -1, wrong] for rows in logits]).cpu().numpy()


def editable(work, inputs):
    """Every token but a leading BOS."""
    return (inputs["position_ids"] > 0) | (inputs["input_ids"] != work.subject.tokenizer.bos_token_id)


def ablated(sae, feature, mask, x):
    if sae.cfg.architecture() == "jumprelu":
        before = x.float() @ sae.W_enc[:, feature] + sae.b_enc[feature]
        activation = before * (before > sae.threshold[feature])
    else:
        activation = sae.encode(x)[..., feature]
    return (x - (activation * mask)[..., None] * sae.W_dec[feature]).to(x.dtype)


def patched(state, x):
    return torch.cat([x[:, :-1], state[:, None]], dim=1)


def edits(work, inputs, last_states):
    """Pairs of a layer and a function of its output. `last_states(inputs)` reads the donors."""
    if work.donors:
        states = last_states(tokenize(work, work.donors))
        return [(layer, partial(patched, states[layer])) for layer in work.layers]
    ablate = partial(ablated, work.dictionary.sae)
    return [(work.dictionary.layer, partial(ablate, f, editable(work, inputs))) for f in work.features]


@contextmanager
def attach_hooks(model, *changes):
    handles = [blocks(model)[i].register_forward_hook(lambda _, __, x, f=f: f(x)) for i, f in changes]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def hooked_states(model, inputs):
    states = []
    with attach_hooks(
        model, *((i, lambda x: states.append(x[:, -1].clone())) for i in range(len(blocks(model))))
    ):
        model(**inputs, logits_to_keep=1, use_cache=False)
    return states


@torch.no_grad()
def run_plain_hooks(work):
    model, inputs = work.subject.model, tokenize(work, work.prompts)

    def run(*changes):
        with attach_hooks(model, *changes):
            return model(**inputs, logits_to_keep=1, use_cache=False).logits

    return margins(work, [run(), *map(run, edits(work, inputs, partial(hooked_states, model)))])


@torch.no_grad()
def run_resumed(work, controls=0):
    """Each edited pass starts from the clean residual stream at the dictionary's layer."""
    model, inputs, layer = work.subject.model, tokenize(work, work.prompts), work.dictionary.layer
    changes, clean = [change for _, change in edits(work, inputs, None)], []
    with attach_hooks(model, (layer, clean.append)):
        logits = [model(**inputs, logits_to_keep=1, use_cache=False).logits]

    def run_from(state):
        with ExitStack() as stack:
            for block in blocks(model)[: layer + 1]:
                stack.enter_context(patch.object(block, "forward", lambda *args, **kwargs: state))
            return model(**inputs, logits_to_keep=1, use_cache=False).logits

    for change in changes:
        edited = change(clean[0])
        logits.append(run_from(edited))
        for unit in torch.nn.functional.normalize(torch.randn(controls, edited.shape[-1])).to(edited):
            run_from(clean[0] + (edited - clean[0]).norm(dim=-1, keepdim=True) * unit)
    return margins(work, logits)


@torch.no_grad()
def run_key_value_cache(work):
    """For patches of the last token only: all tokens before it run once."""
    model, inputs = work.subject.model, tokenize(work, work.prompts)
    past = model(**{name: x[:, :-1] for name, x in inputs.items()}, logits_to_keep=1).past_key_values
    last = inputs | {name: inputs[name][:, -1:] for name in ("input_ids", "position_ids")}

    def run(*changes):
        with attach_hooks(model, *changes):
            logits = model(**last, past_key_values=past).logits
        past.crop(-1)
        return logits

    return margins(work, [run(), *map(run, edits(work, inputs, partial(hooked_states, model)))])


@cache
def nnsight_model():
    module = pytest.importorskip("nnsight", reason="nnsight is not installed: run `tox -e bench`")
    return module.TransformersModel(
        MODEL, task="text-generation", dtype=torch.float32, device=get_device(), dispatch=True
    )


@torch.no_grad()
def nnsight(work):
    """Each edited pass skips the blocks up to the edit, and resumes from the clean residual."""
    model, inputs = nnsight_model(), tokenize(work, work.prompts)
    stack, options = model.model.layers, {"logits_to_keep": 1, "use_cache": False}

    def last_states(donors):
        states = []
        with model.trace(**donors, **options):
            for block in stack:
                states.append(block.output[:, -1].clone())
        return states

    changes, clean, logits = edits(work, inputs, last_states), {}, []
    with model.trace(**inputs, **options):
        for layer in sorted(dict(changes)):
            clean[layer] = stack[layer].output
        logits.append(model.output.logits)
    for layer, change in changes:
        with model.trace(**inputs, **options):
            resumed = change(clean[layer])
            for i in range(layer + 1):
                stack[i].skip(resumed)
            logits.append(model.output.logits)
    return margins(work, logits)


@cache
def bridge():
    """sae-lens's subclass of TransformerLens's model. With no SAE attached, it is that model."""
    pytest.importorskip("transformer_lens", reason="TransformerLens is not installed: run `tox -e bench`")
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    return SAETransformerBridge.boot_transformers(MODEL, device=get_device(), dtype=torch.float32)


def bridged(run, inputs, hooks=(), **options):
    rest = {name: x for name, x in inputs.items() if name != "input_ids"} | options
    hooks = [(name, lambda x, hook, f=f: f(x)) for name, f in hooks]
    return run(inputs["input_ids"], fwd_hooks=hooks, logits_to_keep=1, use_cache=False, **rest)


@torch.no_grad()
def transformer_lens(work):
    """Its `start_at_layer` still computes the earlier blocks, so there is nothing to gain from it."""
    run, inputs, site = bridge().run_with_hooks, tokenize(work, work.prompts), "blocks.{}.hook_out".format

    def last_states(donors):
        states = []
        bridged(
            run,
            donors,
            [(site(i), lambda x: states.append(x[:, -1].clone())) for i in range(work.subject.layers)],
        )
        return states

    changes = [[(site(layer), change)] for layer, change in edits(work, inputs, last_states)]
    return margins(work, [bridged(run, inputs, hooks) for hooks in [[], *changes]])


@torch.no_grad()
def sae_lens(work):
    """The SAE is spliced in with its error term, and a hook zeroes the feature."""
    model, sae, inputs = bridge(), work.dictionary.sae, tokenize(work, work.prompts)
    mask, logits = editable(work, inputs), [bridged(model.run_with_hooks, inputs)]

    def zeroed(feature, activations):
        activations[..., feature] *= ~mask
        return activations

    for feature in work.features:
        hooks = [(model.get_sae_hook_name(sae), partial(zeroed, feature))]
        logits.append(bridged(model.run_with_hooks_with_saes, inputs, hooks, saes=[sae], use_error_term=True))
    return margins(work, logits)
