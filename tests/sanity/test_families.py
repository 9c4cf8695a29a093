"""Each kind of decoder, however it is loaded, gives what plain hooks give or is refused by name."""

import accelerate
import peft
import pytest
import torch

import studylib as sl
from fixtures.tiny import fill, tiny_model, tiny_prompts, tiny_tokenizer
from tests.sanity import oracle

pytestmark = pytest.mark.thorough

SHARED = """llama mistral qwen2 qwen3 olmo2 smollm3 phi3 granite gemma2 gemma3_text gpt2 gpt_bigcode opt
    gpt_neox phi cohere mixtral qwen3_moe gpt_oss deepseek_v3""".split()  # noqa: SIM905
PLAIN = "gptj gpt_neo bloom mpt falcon llama4_text gemma4_text mamba rwkv lfm2 qwen3_5_text".split()  # noqa: SIM905
VECTOR = torch.linspace(-1, 1, 32)
PROMPTS, DONORS = tiny_prompts(2), tiny_prompts(2, seed=1)
TOKENIZER = tiny_tokenizer()


def assert_agrees(model):
    """A steer of every token, one of an inner token at two layers, and a patch. Returns the pass taken.

    In bfloat16 no two orders of summation agree, so there the gap must be one that the gate calls noise.
    """
    subject = sl.Subject(model, TOKENIZER, precision="native")

    def patched(i, n):
        donor = oracle.states(model, oracle.tokens(TOKENIZER, DONORS[i])[0], 2)[-1]
        return [(2, lambda x: x.index_copy(0, torch.tensor([n - 1]), donor[None]))]

    cases = {
        sl.steer(0, VECTOR): lambda i, n: [(0, oracle.add(VECTOR))],
        sl.steer([1, 2], VECTOR, positions=-3): lambda i, n: [(j, oracle.add(VECTOR, n - 3)) for j in (1, 2)],
        sl.patch(2, DONORS): patched,
    }
    tolerance = 1e-3 if model.dtype == torch.float32 else None
    effects = subject.compare(list(cases), PROMPTS, controls=0)
    for effect, hooks_for in zip(effects, cases.values(), strict=True):
        oracle.assert_agrees(subject, effect, PROMPTS, hooks_for, tolerance)
    assert all(record.passed for record in effects[0].records)
    return subject.describe()["pass"].partition(",")[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("family", SHARED + PLAIN)
def test_a_family_agrees_with_plain_hooks(family, dtype, device):
    actual = assert_agrees(tiny_model(family).to(device, dtype))
    if family != "gptj":  # it shares prefixes in transformers 5.27, and not in 5.23
        assert actual == ("shared prefixes" if family in SHARED else "plain")


@pytest.mark.parametrize("family", PLAIN)
def test_a_family_generates_as_it_does_alone_or_is_refused_by_name(family):
    subject = sl.Subject(tiny_model(family), TOKENIZER)
    prompts = [sl.Prompt(text) for text in ("a", "a longer one")]
    request = sl.steer(1, VECTOR), prompts, lambda p, t: True
    if family in ("rwkv", "gemma4_text"):
        with pytest.raises(TypeError, match=f"{type(subject.model).__name__} is not supported in generation"):
            subject.generate(*request, scope="both")
        return
    effect = subject.generate(*request, scope="both", max_new_tokens=3, controls=0)
    assert [r.clean_text for r in effect.records] == [
        oracle.greedy(subject, p, lambda n: [], 3) for p in prompts
    ]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attn_implementation": "eager"}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
    ids=str,
)
def test_settings_that_change_attention_agree(family, settings):
    assert_agrees(tiny_model(family, **settings))


def test_no_prompt_gets_the_rotary_table_of_a_longer_one():
    """Phi-3 changes the table of a whole batch once any sequence in it passes the original length."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=40)
    assert assert_agrees(model) == "shared prefixes"
    with pytest.raises(ValueError, match="longer than the model's context of 40"):
        sl.Subject(model, TOKENIZER).score([*PROMPTS, sl.Prompt("a" * 40, ("a", "b"), 0)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("gemma3n_text", "Gemma3nForCausalLM has no single residual stream"),
        ("bert", "BertLMHeadModel is not supported: it is not a causal decoder"),
    ],
)
def test_a_family_that_cannot_be_edited_is_refused_by_name(family, message, dtype):
    model = tiny_model(family).to(dtype)
    before = oracle.forward(model, [5, 6, 7])
    with pytest.raises(TypeError, match=message):
        sl.Subject(model, TOKENIZER).measure(sl.steer(0, VECTOR), PROMPTS)
    assert torch.equal(oracle.forward(model, [5, 6, 7]), before)


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear"),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], use_dora=True),
    "lora on the ends": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens", "lm_head"]),
    "saved ends": lambda: peft.LoraConfig(
        r=2, target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head"]
    ),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
}


def adapted(name, dtype=torch.float32):
    """With weights that are not the neutral ones that an adapter starts from."""
    model = peft.get_peft_model(tiny_model("llama").to(dtype), ADAPTERS[name]())
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 8 + (1 in weight.shape))
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_model_under_an_adapter_agrees(adapter, dtype):
    assert assert_agrees(adapted(adapter, dtype)) == "shared prefixes"


def test_an_adapter_counts_only_while_it_is_enabled():
    def margins(subject):
        return [record.margin for record in subject.score(PROMPTS).records]

    subject, base = (
        sl.Subject(adapted("lora"), TOKENIZER),
        margins(sl.Subject(tiny_model("llama"), TOKENIZER)),
    )
    assert margins(subject) != pytest.approx(base, abs=0.01)
    with subject.model.disable_adapter():
        assert margins(subject) == pytest.approx(base, abs=1e-4)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_an_adapter_that_adds_tokens_is_refused_by_name(kind):
    model = fill(peft.get_peft_model(tiny_model("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)))
    with pytest.raises(TypeError, match=r"PeftModelForCausalLM .* virtual tokens"):
        sl.Subject(model, TOKENIZER).score(PROMPTS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["gemma2", "gpt2", "bloom"])
def test_a_model_with_blocks_on_disk_agrees_and_stays_there(family, dtype, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    places = {name.rpartition(".")[0] for name in model.state_dict()}
    blocks = [name for name, module in model.named_modules() if module in list(oracle.blocks(model))]
    places = {name: "cpu" for name in places if not name.startswith(tuple(blocks))}
    places |= dict(zip(blocks, ["cpu", "disk", "cpu", "disk"], strict=True))
    model = type(model).from_pretrained(
        tmp_path, dtype=dtype, device_map=places, offload_folder=tmp_path / "o"
    )
    assert assert_agrees(model) == ("shared prefixes" if family in SHARED else "plain")
    assert [next(block.parameters()).is_meta for block in oracle.blocks(model)] == [False, True] * 2


def test_a_wholly_offloaded_model_agrees():
    model = accelerate.cpu_offload(tiny_model("llama"), execution_device="cpu")
    assert all(weight.is_meta for weight in model.parameters())
    assert assert_agrees(model) == "shared prefixes"


def test_an_automatic_device_map_agrees(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    assert assert_agrees(sl.Subject.load(tmp_path, device="auto").model) == "shared prefixes"
