"""The naive computation that the engine must match: one sequence at a time, with plain hooks."""

import pytest
import torch


def blocks(model):
    modules = model.get_decoder().named_modules()
    return next(module for name, module in modules if name.rpartition(".")[2] in ("layers", "h", "blocks"))


def forward(model, ids, hooks=()):
    """`hooks` are pairs of a layer and a function from that block's [tokens, width] output to a new one."""

    def attach(layer, change):
        def hook(module, inputs, output):
            hidden = output if torch.is_tensor(output) else output[0]
            hidden = change(hidden[0].to("cpu", torch.float32, copy=True)).to(hidden)[None]
            return hidden if torch.is_tensor(output) else (hidden, *output[1:])

        return blocks(model)[layer].register_forward_hook(hook)

    handles = [attach(*hook) for hook in hooks]
    try:
        with torch.no_grad():
            inputs = torch.tensor([ids], device=model.device if model.device.type == "cuda" else "cpu")
            return model(input_ids=inputs, use_cache=False).logits[0].float().cpu()
    finally:
        for handle in handles:
            handle.remove()


def states(model, ids, layer):
    seen = []
    forward(model, ids, [(layer, lambda x: seen.append(x) or x)])
    return seen[0]


def tokens(tokenizer, prompt):
    """For the tiny byte-level tokenizer."""
    text = f"{prompt.system}\n\n{prompt.text}" if prompt.system else prompt.text
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    return ids["input_ids"], [tokenizer.encode(c, add_special_tokens=False) for c in prompt.choices]


def measure(model, tokenizer, prompt, hooks):
    ids, choices = tokens(tokenizer, prompt)
    scores, changes = {"clean": [], "edited": []}, {}
    for choice in choices:
        logits = {
            name: forward(model, ids + choice[:-1], applied)[len(ids) - 1 :]
            for name, applied in (("clean", ()), ("edited", hooks))
        }
        for name, rows in logits.items():
            scores[name].append(float(rows.log_softmax(-1)[range(len(choice)), choice].sum()))
        changes |= {tuple(choice[:i]): row for i, row in enumerate(logits["edited"] - logits["clean"])}
    margins = {
        f"{name}_margin": values[prompt.answer] - max(v for i, v in enumerate(values) if i != prompt.answer)
        for name, values in scores.items()
    }
    others = [i for i in range(len(choices)) if i != prompt.answer]
    deciding = {prompt.answer, *(max(others, key=values.__getitem__) for values in scores.values())}
    prefixes = {tuple(choices[i][:length]) for i in deciding for length in range(len(choices[i]))}
    reach = sum(float(changes[prefix].max() - changes[prefix].min()) for prefix in prefixes)
    return margins | {"logit_delta": float(changes[()].abs().max()), "reach": reach}


def assert_agrees(subject, effect, prompts, hooks_for, tolerance=1e-3):
    """`hooks_for(index, length of the prompt)` gives the plain hooks that stand for the edit.

    A tolerance of None is the record's own noise floor.
    """
    for i, (record, prompt) in enumerate(zip(effect.records, prompts, strict=True)):
        hooks = hooks_for(i, len(tokens(subject.tokenizer, prompt)[0]))
        expected = measure(subject.model, subject.tokenizer, prompt, hooks)
        found = {name: getattr(record, name) for name in expected}
        assert found == pytest.approx(expected, abs=tolerance or record.floor), (effect.edit, found, expected)


def add(vector, rows=slice(1, None)):
    def change(x):
        x[rows] += vector
        return x

    return change


def ablated(sae, features, to=0.0):
    """Through the SAE's own encode and decode, keeping its reconstruction error."""

    def change(x):
        error = x - sae.decode(sae.encode(x))
        activations = sae.encode(x).clone()
        activations[:, features] = torch.as_tensor(to)
        x[1:] = (sae.decode(activations) + error)[1:]
        return x

    return change


def greedy(subject, prompt, hooks_for, steps=4):
    ids = tokens(subject.tokenizer, prompt)[0]
    hooks, reply = hooks_for(len(ids)), []
    for _ in range(steps):
        reply.append(int(forward(subject.model, ids + reply, hooks)[-1].argmax()))
        if reply[-1] == subject.tokenizer.eos_token_id:
            return subject.tokenizer.decode(reply[:-1])
    return subject.tokenizer.decode(reply)
