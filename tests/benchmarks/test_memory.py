"""Peak resident memory of whole processes, on random weights. No network; Linux only."""

import subprocess
import sys

import pytest

SETUP = """
import resource, numpy as np, torch, transformers, studylib as sl
from fixtures.tiny import tiny_model, tiny_prompts, tiny_tokenizer
"""
MANY_CHOICES = """
rng = np.random.RandomState(0)
choices = ["".join(rng.choice(list("abcdefghijklmnop"), 10)) for _ in range(200)]
subject = sl.Subject(tiny_model("llama", vocab_size=256_000), tiny_tokenizer())
assert subject.measure(sl.steer(1, torch.ones(32)), [sl.Prompt("q", choices, 0)], controls=0).passing
"""
BILLION_PARAMETERS = """
config = transformers.LlamaConfig(
    vocab_size=32_000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=20, num_key_value_heads=4
)
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.{dtype})
model.to_empty(device="cpu")
for tensor in (*model.parameters(), *model.buffers()):
    tensor.data.copy_(torch.randn(tensor.shape[-1]) / 50)
assert model.num_parameters() > 1e9
sl.Subject(model, tiny_tokenizer()).measure(sl.steer(18, torch.ones(2048)), tiny_prompts(16), controls=1)
"""


def measure_peak_bytes(source):
    report = "print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    return int(
        subprocess.run(
            [sys.executable, "-c", SETUP + source + report], stdout=subprocess.PIPE, check=True
        ).stdout
    )


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")


def test_200_ten_token_choices_with_a_256k_vocabulary_stay_under_1500_megabytes():
    peak_bytes = measure_peak_bytes(MANY_CHOICES)
    print(f"peak {peak_bytes / 1e9:.2f} GB")
    assert peak_bytes < 1.5e9


def test_bfloat16_weights_take_at_most_65_percent_of_float32s_memory():
    half, full = (
        measure_peak_bytes(BILLION_PARAMETERS.format(dtype=dtype)) for dtype in ("bfloat16", "float32")
    )
    print(f"peak {half / 1e9:.2f} GB against {full / 1e9:.2f} GB: {half / full:.2f}")
    assert half <= 0.65 * full
