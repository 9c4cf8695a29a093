"""One prompt at a time through the stock processor and model, under plain hooks."""

import torch

from tests.sanity.oracle import blocks


def inputs(subject, prompt, reply=""):
    picture = [] if prompt.image is None else [{"type": "image"}]
    turn = {"role": "user", "content": [*picture, {"type": "text", "text": prompt.text}]}
    text = subject.tokenizer.apply_chat_template([turn], add_generation_prompt=True) + reply
    images = None if prompt.image is None else [prompt.image]
    return subject.tokenizer(text=[text], images=images, add_special_tokens=False, return_tensors="pt")


def logits(subject, batch, layer=0, change=lambda x: x):
    hook = blocks(subject.model)[layer].register_forward_hook(lambda m, i, x: change(x[0].clone())[None])
    try:
        with torch.no_grad():
            return subject.model(**batch).logits[0]
    finally:
        hook.remove()


def state(subject, prompt, layer):
    seen = []
    logits(subject, inputs(subject, prompt), layer, lambda x: seen.append(x) or x)
    return seen[0]


def margin(subject, prompt, layer=0, change=lambda x, last: x):
    """`change` gets the block's output and the position of the prompt's last token."""
    last, scores = inputs(subject, prompt).input_ids.shape[1] - 1, []
    for choice in prompt.choices:
        batch = inputs(subject, prompt, choice)
        log_probs = logits(subject, batch, layer, lambda x: change(x, last))[last:-1].log_softmax(-1)
        scores.append(float(log_probs.gather(1, batch.input_ids[0, last + 1 :, None]).sum()))
    return scores.pop(prompt.answer) - max(scores)
