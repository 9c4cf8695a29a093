"""Each hook point agrees with plain hooks on every family that has it, and is refused by name elsewhere."""

import copy
from functools import cache

import pytest
import torch

import studylib as sl
from fixtures.tiny import tiny_model, tiny_prompts, tiny_subject, tiny_tokenizer
from studylib.models.hook_points import Location
from tests.sanity import hook_oracle, oracle
from tests.sanity.hook_oracle import assign

TOKENIZER = tiny_tokenizer()
PROMPTS, DONORS = tiny_prompts(2), tiny_prompts(2, seed=1)
ALIGNED = [sl.Prompt(text, ("a", "b"), 0) for text in ("abcd", "abce", "fg", "abhh")]
REFERENCES = [sl.Prompt(text) for text in ("hgfe", "cc", "aaba", "de", "abcdefg")]
QUICK_FAMILIES = ("gemma2", "gpt2")
get_subject = cache(tiny_subject)


def mark_families(families):
    return [
        pytest.param(f, marks=pytest.mark.cpu if f in QUICK_FAMILIES else pytest.mark.thorough)
        for f in families
    ]


def get_points(layer):
    return [sl.Head(layer, 2), sl.Attention(layer), sl.MLP(layer), sl.MLPHidden(layer), sl.Neuron(layer, 5)]


def get_ids(prompt):
    return oracle.tokens(TOKENIZER, prompt)[0]


def assert_margins(effect, model, prompts, get_changes):
    for i, (record, prompt) in enumerate(zip(effect.records, prompts, strict=True)):
        expected = hook_oracle.compute_margin(model, TOKENIZER, prompt, get_changes(i, len(get_ids(prompt))))
        assert record.edited_margin == pytest.approx(expected, abs=1e-3), effect.edit
    assert max(abs(record.edited_margin - record.clean_margin) for record in effect.records) > 1e-3, (
        effect.edit
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("family", mark_families(hook_oracle.MODULES))
def test_each_hook_point_agrees_with_plain_hooks(family, dtype, device):
    """The oracle always computes in float32, on the same weights."""
    model = tiny_model(family).to(dtype)
    reference, subject = copy.deepcopy(model).float(), sl.Subject(model.to(device), TOKENIZER)
    cases = {}
    for point in get_points(3 if family == "qwen3_5_text" else 1):
        if hook_oracle.get_module_name(family, point) is None:
            with pytest.raises(ValueError, match=rf"No hook point {type(point).__name__}\("):
                subject.measure(sl.zero_ablate(point), PROMPTS)
            continue
        donors = [hook_oracle.read(reference, get_ids(donor), point)[-1] for donor in DONORS]
        torch.testing.assert_close(
            subject.last_states(DONORS, point).cpu(), torch.stack(donors), atol=1e-3, rtol=0
        )
        vector = torch.linspace(-2, 1, len(donors[0]))
        cases |= {
            sl.zero_ablate(point): lambda i, n, p=point: [(p, assign(slice(1, None), 0))],
            sl.steer(point, vector, positions=-1): lambda i, n, p=point, v=vector: [
                (p, oracle.add(v, n - 1))
            ],
            sl.patch(point, DONORS): lambda i, n, p=point, d=donors: [(p, assign(n - 1, d[i]))],
        }
    cases[sl.steer(0, torch.ones(32).cumsum(0) / 16)] = None
    effects = subject.compare(list(cases), PROMPTS, controls=1)
    for effect, get_changes in zip(effects[:-1], cases.values(), strict=False):
        for i, (record, prompt) in enumerate(zip(effect.records, PROMPTS, strict=True)):
            changes = get_changes(i, len(get_ids(prompt)))
            expected = hook_oracle.compute_margin(reference, TOKENIZER, prompt, changes)
            assert record.edited_margin == pytest.approx(expected, abs=1e-3), effect.edit
        is_silent_unit = family == "opt" and "Neuron" in effect.edit  # a ReLU can be zero in both prompts
        assert is_silent_unit or all(record.size > 0 for record in effect.records)
    oracle_subject = sl.Subject(reference, TOKENIZER)
    oracle.assert_agrees(
        oracle_subject, effects[-1], PROMPTS, lambda i, n: [(0, oracle.add(torch.ones(32).cumsum(0) / 16))]
    )


@pytest.mark.parametrize("family", mark_families(["gemma2", "gpt2", "granite", "gptj"]))
def test_a_list_of_hook_points_is_edited_in_one_pass(family):
    subject = get_subject(family)
    points = [
        sl.Head(2, 1),
        sl.Neuron(0, 3),
        sl.Head(2, 3),
        sl.MLP(3),
        sl.Attention(1),
        sl.Head(0, 0),
        sl.Neuron(0, 9),
    ]
    effect = subject.measure(sl.zero_ablate(points), PROMPTS, controls=2)
    assert_margins(
        effect, subject.model, PROMPTS, lambda i, n: [(p, assign(slice(1, None), 0)) for p in points]
    )


@pytest.mark.cpu
@pytest.mark.parametrize("point", get_points(1), ids=str)
@pytest.mark.parametrize("positions", ["all", "last"])
def test_a_mean_over_reference_prompts_is_taken_position_by_position(point, positions):
    subject = get_subject("gemma2")
    values = [hook_oracle.read(subject.model, get_ids(prompt), point) for prompt in REFERENCES]

    def get_changes(i, n):
        if positions == "last":
            return [(point, assign(n - 1, torch.stack([x[-1] for x in values]).mean(0)))]
        return [(point, assign(slice(1, n), torch.stack([x[1:] for x in values if len(x) == n]).mean(0)))]

    effect = subject.measure(sl.mean_ablate(point, REFERENCES, positions=positions), ALIGNED, controls=0)
    assert_margins(effect, subject.model, ALIGNED, get_changes)


@pytest.mark.cpu
def test_each_prompt_gets_its_own_steering_vector_on_a_shared_prefix():
    subject, point = get_subject("gemma2"), sl.Head(1, 1)
    vectors = 3 * torch.randn(len(ALIGNED), 8, generator=torch.Generator().manual_seed(0))
    effect = subject.measure(sl.steer(point, vectors), ALIGNED, controls=0)
    assert_margins(effect, subject.model, ALIGNED, lambda i, n: [(point, oracle.add(vectors[i]))])


@pytest.mark.cpu
@pytest.mark.parametrize("point", get_points(1), ids=str)
def test_generation_agrees_with_plain_hooks(point):
    subject, prompts = get_subject("gemma2"), [sl.Prompt(prompt.text) for prompt in PROMPTS]
    vector = 30 * torch.linspace(-1, 1, subject.last_states(prompts, point).shape[1])
    effect = subject.generate(
        sl.steer(point, vector), prompts, lambda p, t: len(t) / 2, scope="both", max_new_tokens=3, controls=1
    )
    for record, prompt in zip(effect.records, prompts, strict=True):
        with hook_oracle.attach(subject.model, point, oracle.add(vector)):
            assert record.edited_text == oracle.greedy(subject, prompt, lambda n: [], 3)
        assert (record.metrics["score"].edited, record.edited_margin) == (len(record.edited_text) / 2, None)
        assert record.passed


@pytest.mark.cpu
@pytest.mark.parametrize("point", get_points(3), ids=str)
def test_a_control_has_the_edits_norm_at_its_hook_point(point):
    """With a tiny step the model is linear, so the controls' mean squared shift is |step|^2 |gradient|^2 / width."""
    subject, prompt = get_subject("llama"), ALIGNED[0]
    target = sl.MLPHidden(3) if isinstance(point, sl.Neuron) else point
    width, clean = (
        subject.last_states([prompt], target).shape[1],
        hook_oracle.compute_margin(subject.model, TOKENIZER, prompt),
    )
    shifts = [
        hook_oracle.compute_margin(subject.model, TOKENIZER, prompt, [(target, oracle.add(0.1 * row, -1))])
        - clean
        for row in torch.eye(width)
    ]
    vector = 0.1 * torch.eye(subject.last_states([prompt], point).shape[1])[0]
    [record] = subject.measure(sl.steer(point, vector, positions="last"), [prompt], controls=400).records
    actual = (torch.tensor(record.control_margins) - clean).square().mean()
    assert (record.size, actual) == (
        pytest.approx(0.1, rel=1e-3),
        pytest.approx(torch.tensor(shifts).square().mean(), rel=0.25),
    )


@pytest.mark.parametrize("family", mark_families(["gemma2", "gpt2", "granite", "cohere", "bloom"]))
def test_the_direct_effect_holds_every_other_sublayer_at_its_clean_value(family):
    subject, prompt = get_subject(family), ALIGNED[0]
    points = [sl.Head(1, 2), sl.Head(1, 3), sl.Neuron(2, 5), sl.Attention(3)]
    model, ids = subject.model, get_ids(prompt)
    frozen = []
    for sublayer in (kind(layer) for layer in range(4) for kind in (sl.Attention, sl.MLP)):
        own = [
            p
            for p in points
            if p.layer == sublayer.layer and isinstance(p, sl.Neuron) == isinstance(sublayer, sl.MLP)
        ]
        values = []
        hook_oracle.run(
            model,
            ids,
            [
                *((p, assign(slice(1, None), 0)) for p in own),
                (sublayer, lambda x, v=values: v.append(x) or x),
            ],
        )
        frozen.append((sublayer, assign(slice(None), values[0])))
    expected = pytest.approx(hook_oracle.compute_margin(model, TOKENIZER, prompt, frozen), abs=1e-3)
    [record] = subject.measure(sl.zero_ablate(points), [prompt], controls=0).records
    assert record.direct_margin == expected
    assert record.edited_margin != expected


@pytest.mark.cpu
@pytest.mark.parametrize("receiver", ["logits", sl.Query, sl.Key, sl.Value])
def test_a_path_patch_changes_only_the_receivers_input(receiver):
    """On GPT-2, whose fused projection gives query, key and value side by side."""
    subject, sender = tiny_subject("gpt2"), sl.Head(0, 1)
    model, prompt, donor = subject.model, ALIGNED[0], sl.Prompt("hgfe")
    for block in model.transformer.h:  # attention is sharp, so that queries and keys matter
        block.attn.c_attn.weight.data *= 3
    ids, blocks = get_ids(prompt), model.transformer.h
    gap = hook_oracle.read(model, get_ids(donor), sender) - hook_oracle.read(model, ids, sender)
    change, handles = gap @ blocks[0].attn.c_proj.weight.data[8:16], []
    if receiver == "logits":
        handles.append(model.transformer.ln_f.register_forward_pre_hook(lambda m, args: (args[0] + change,)))
    heads = [] if receiver == "logits" else [(2, 0), (3, 2)]
    inputs = [
        blocks[i].attn.c_attn(blocks[i].ln_1(oracle.states(model, ids, i - 1) + change)).data
        for i, _ in heads
    ]
    for (layer, head), values in zip(heads, inputs, strict=True):
        columns = torch.arange(8) + 8 * head + 32 * [sl.Query, sl.Key, sl.Value].index(receiver)
        hook = lambda m, args, x, c=columns, v=values: x.index_copy(2, c, v[None, :, c])  # noqa: E731
        handles.append(blocks[layer].attn.c_attn.register_forward_hook(hook))
    expected = hook_oracle.compute_margin(model, TOKENIZER, prompt)
    for handle in handles:
        handle.remove()
    edit = sl.path_patch(sender, [receiver(*head) for head in heads] or "logits", [donor])
    [record] = subject.measure(edit, [prompt], controls=2).records
    assert record.edited_margin == pytest.approx(expected, abs=2e-5)
    assert abs(record.edited_margin - record.clean_margin) > 2e-4
    assert None not in record.control_choices


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["gemma2", "llama"])
def test_a_value_of_one_query_head_leaves_the_rest_of_its_group(family):
    subject = get_subject(family)
    value, head = subject.compare(
        [sl.zero_ablate(p, positions=slice(None)) for p in (sl.Value(1, 1), sl.Head(1, 1))],
        ALIGNED,
        controls=0,
    )
    assert value.metrics["margin"].shifts == pytest.approx(head.metrics["margin"].shifts, abs=1e-4)
    assert value.passing


class AttentionInput(sl.HookPoint):
    """Llama passes this tensor by keyword."""

    def locate(self, block):
        return Location(block.taps[block.attention.entry, "input"])


@pytest.mark.cpu
def test_a_hook_point_of_the_users_own_is_one_class():
    edits = [sl.zero_ablate(point, positions=slice(None)) for point in (AttentionInput(1), sl.Attention(1))]
    own, built_in = get_subject("llama").compare(edits, ALIGNED, controls=1)
    assert own.metrics["margin"].shifts == pytest.approx(built_in.metrics["margin"].shifts, abs=1e-4)
    assert own.passing


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("create_edit", "message"),
    [
        (lambda: sl.zero_ablate(sl.Head(1, 4)), r"Head\(1, 4\).* has heads 0 to 3"),
        (lambda: sl.zero_ablate(sl.Neuron(1, 64)), r"Neuron\(1, 64\).* has neurons 0 to 63"),
        (lambda: sl.zero_ablate(sl.MLP(4)), r"MLP\(4\).* has layers 0 to 3"),
        (lambda: sl.zero_ablate(sl.Head(1, -1)), r"index -1 in Head\(1, -1\)"),
        (lambda: sl.zero_ablate([sl.MLP(1), sl.MLP(1)]), r"listed twice: MLP\(1\)"),
        (lambda: sl.steer(sl.Head(1, 0), torch.ones(32)), r"Head\(1, 0\) have width 8"),
        (lambda: sl.steer(1, torch.ones(3, 32)), r"would have shape \(4, 32\)"),
        (lambda: sl.mean_ablate(sl.MLP(1), REFERENCES[:1]), "Prompt '2' has 6 tokens"),
        (lambda: sl.path_patch(sl.Head(2, 0), sl.Query(2, 1), ALIGNED), "not after every sender"),
        (lambda: sl.path_patch(sl.Head(1, 0), sl.MLP(2), ALIGNED), "Query, Key or Value"),
    ],
)
def test_a_bad_hook_point_is_named(create_edit, message):
    with pytest.raises(ValueError, match=message):
        get_subject("gemma2").measure(create_edit(), ALIGNED)
