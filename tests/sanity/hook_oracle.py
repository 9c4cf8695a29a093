"""Plain hooks at each hook point, from a table of module names that was read off each family's source."""

from contextlib import ExitStack

import torch

from tests.sanity import oracle

LLAMA = {"heads": "self_attn.o_proj", "hidden": "mlp.down_proj"}
POST_NORMS = LLAMA | {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
EXPERTS = {"heads": "self_attn.o_proj", "mlp": "mlp"}
GPT2 = {"heads": "attn.c_proj", "hidden": "mlp.c_proj"}
BLOOM = {"heads": "self_attention.dense", "hidden": "mlp.dense_4h_to_h"}
MODULES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "granite", "cohere"], LLAMA),
    **dict.fromkeys(["olmo2", "gemma2", "gemma3_text", "gemma4_text"], POST_NORMS),
    **dict.fromkeys(["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"], EXPERTS),
    "gpt2": GPT2,
    "gpt_bigcode": GPT2,
    "opt": {"heads": "self_attn.out_proj", "hidden": "fc2"},
    "xglm": {"heads": "self_attn.out_proj", "hidden": "fc2"},
    "gpt_neox": {"heads": "attention.dense", "hidden": "mlp.dense_4h_to_h"},
    "phi": {"heads": "self_attn.dense", "hidden": "mlp.fc2"},
    "gptj": {"heads": "attn.out_proj", "hidden": "mlp.fc_out"},
    "gpt_neo": {"heads": "attn.attention.out_proj", "hidden": "mlp.c_proj"},
    "bloom": BLOOM,
    "falcon": BLOOM,
    "mpt": {"heads": "attn.out_proj", "hidden": "ffn.down_proj"},
    "llama4_text": {"heads": "self_attn.o_proj", "mlp": "feed_forward"},
    "lfm2": {"heads": "self_attn.out_proj", "hidden": "feed_forward.w2"},
    "qwen3_5_text": LLAMA,
    "rwkv": {"mlp": "feed_forward"},
    "mamba": {},
}
TENSORS = {"Head": "heads", "Attention": "attention", "MLP": "mlp", "MLPHidden": "hidden", "Neuron": "hidden"}


def get_module_name(family, point):
    """None if the family has no such hook point."""
    names = MODULES[family]
    names = {"attention": names.get("heads"), "mlp": names.get("hidden")} | names
    return names.get(TENSORS[type(point).__name__])


def attach(model, point, change):
    """Replaces the [tokens, width] value of `point` by `change(value)`. Returns the hook's handle."""
    kind, family = type(point).__name__, model.config.model_type
    module = oracle.blocks(model)[point.layer].get_submodule(get_module_name(family, point))
    multiplier = getattr(model.config, "residual_multiplier", 1)

    def edit_input(module, args):
        x = args[0].clone()
        rows = x.view(-1, x.shape[-1])
        size = {"Head": x.shape[-1] // model.config.num_attention_heads, "Neuron": 1}.get(kind, x.shape[-1])
        columns = slice(getattr(point, "index", 0) * size, (getattr(point, "index", 0) + 1) * size)
        rows[:, columns] = change(rows[:, columns].clone())
        return (x,)

    def edit_output(module, args, output):
        x = output if torch.is_tensor(output) else output[0]
        x = (change(multiplier * x.reshape(-1, x.shape[-1])) / multiplier).view_as(x)
        return x if torch.is_tensor(output) else (x, *output[1:])

    if kind in ("Attention", "MLP"):
        return module.register_forward_hook(edit_output)
    return module.register_forward_pre_hook(edit_input)


def run(model, ids, changes=()):
    """Logits of one sequence under `changes`, pairs of a hook point and a function."""
    with ExitStack() as stack:
        for point, change in changes:
            stack.enter_context(attach(model, point, change))
        return oracle.forward(model, list(ids))


def read(model, ids, point):
    values = []
    run(model, ids, [(point, lambda x: values.append(x.clone()) or x)])
    return values[0]


def compute_margin(model, tokenizer, prompt, changes=()):
    ids, choices = oracle.tokens(tokenizer, prompt)
    scores = [
        float(
            run(model, ids + choice[:-1], changes)[len(ids) - 1 :]
            .log_softmax(-1)[range(len(choice)), choice]
            .sum()
        )
        for choice in choices
    ]
    return scores.pop(prompt.answer) - max(scores)


def assign(rows, value):
    def change(x):
        x[rows] = value
        return x

    return change
