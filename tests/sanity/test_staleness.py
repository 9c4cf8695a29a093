"""After any one input of a measurement changes, neither `keep`, the journal nor a cache gives the old result."""

from dataclasses import replace

import peft
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import studylib as sl
from fixtures.planted import CAUSE, planted_dictionary, planted_prompts, planted_subject
from fixtures.tiny import tiny_dictionary, tiny_prompts, tiny_subject
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from studylib.plugin.study import Study


class Measurement:
    """Inputs that are changed in place, under one long-lived Subject."""

    def __init__(self, directory):
        base = tiny_vision_subject()
        self.dictionary = tiny_dictionary(base)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            config = peft.LoraConfig(target_modules=r".*vision_tower.*fc1", init_lora_weights=False)
            self.model = peft.get_peft_model(base.model, config).eval()
        self.subject = sl.Subject(self.model, base.tokenizer)
        self.image_path = directory / "image.png"
        tiny_image(0).save(self.image_path)
        self.prompts = [replace(prompt, image=self.image_path) for prompt in tiny_prompts(3)]
        self.donors, self.positions = tiny_prompts(3, seed=1), [-1]
        self.vector, self.helper = torch.linspace(-1, 1, base.width), lambda vector: vector

    def measure(self):
        edit = sl.patch(0, self.donors) + sl.ablate(self.dictionary, range(64))
        edit += sl.steer(2, self.helper(self.vector), positions=self.positions)
        return self.subject.measure(edit, self.prompts, controls=1)

    def find_module(self, suffix):
        return next(module for name, module in self.model.named_modules() if name.endswith(suffix))


def change_answer(measurement, index):
    prompt = measurement.prompts[index]
    measurement.prompts[index] = replace(prompt, answer=1 - prompt.answer)


CHANGES = {
    "weights": lambda m, i: m.find_module(f"{i}.mlp.down_proj").weight.data.mul_(1.5),
    "vision weights": lambda m, i: m.find_module("fc2").weight.data.mul_(2 + i),
    "adapter": lambda m, i: m.find_module("fc1").scale_layer(2 + i),
    "dtype": lambda m, i: m.model.to(torch.bfloat16),
    "gate": lambda m, i: setattr(m.subject, "gate", sl.Gate(threshold=0.5 + i)),
    "vector": lambda m, i: m.vector[i].add_(5),
    "SAE": lambda m, i: m.dictionary.sae.W_dec.data.mul_(2 + i),
    "donors": lambda m, i: m.donors.insert(i % 2, m.donors.pop()),
    "positions": lambda m, i: m.positions.append(-2 - i),
    "answers": change_answer,
    "image": lambda m, i: tiny_image(1 + i).save(m.image_path),
    "helper function": lambda m, i: setattr(m, "helper", lambda vector: (2 + i) * vector),
    "patched method": lambda m, i: setattr(
        m.find_module(f"language_model.layers.{i}.mlp"), "forward", torch.tanh
    ),
}


@pytest.mark.thorough
@given(st.permutations([name for name in CHANGES if name != "patched method"]), st.integers(0, 2))
@settings(derandomize=True, deadline=None, max_examples=2, phases=[Phase.generate])
def test_no_old_result_follows_a_change_of_one_input(tmp_path_factory, order, index):
    directory = tmp_path_factory.mktemp("staleness")
    live, study, order = Measurement(directory), Study(directory / "run"), [*order, "patched method"]

    def measure_with_journal():
        with sl.resumable(directory / "journal") as journal:
            return live.measure(), journal.reused

    for step, name in enumerate(order):
        old = study.keep(name, live.measure)
        assert measure_with_journal()[0] == old
        effect, reused_count = measure_with_journal()
        assert (effect, reused_count > 0) == (old, True), f"nothing is reused before the change of {name}"

        CHANGES[name](live, index)
        fresh = Measurement(tmp_path_factory.mktemp("oracle"))  # has measured nothing, so it caches nothing
        for applied in order[: step + 1]:
            CHANGES[applied](fresh, index)
        expected = fresh.measure()

        assert expected.records != old.records, f"the change of {name} has no effect"
        assert measure_with_journal()[0] == expected, f"the journal after {name}"
        assert live.measure() == expected, f"a cache after {name}"
        with pytest.raises(ValueError, match="already used with different inputs"):
            study.keep(name, live.measure)


@pytest.mark.cpu
@pytest.mark.parametrize("is_visible_to_hash", [True, False])
def test_a_resumed_run_recomputes_after_a_helper_changed_the_model(tmp_path, monkeypatch, is_visible_to_hash):
    subject, prompts = planted_subject(), planted_prompts(20)
    edit = sl.ablate(planted_dictionary(), CAUSE)
    mlp = subject.model.model.layers[2].mlp
    with sl.resumable(tmp_path):
        assert subject.measure(edit, prompts).verdict == "effect"
    if is_visible_to_hash:
        mlp.forward = lambda x: 0 * x
    else:  # only recomputing a finished batch can detect a patch of a library function
        linear = torch.nn.functional.linear
        monkeypatch.setattr(
            torch.nn.functional,
            "linear",
            lambda x, w, b=None: linear(x, w, b) * (w is not mlp.down_proj.weight),
        )
    expected = subject.measure(edit, prompts)
    with sl.resumable(tmp_path) as journal:
        assert subject.measure(edit, prompts) == expected
    assert (expected.verdict == "effect", journal.reused) == (False, 0)


@pytest.mark.cpu
def test_an_edit_copies_its_positions_and_vector():
    positions, vector, edits = [], torch.ones(32), []
    for position in (-1, -2, -3):
        positions.append(position)
        edits.append(sl.steer(1, vector, positions=positions))
    vector.zero_()
    effects = tiny_subject("llama").compare(edits, tiny_prompts(2), controls=0)
    assert [effect.records[0].size for effect in effects] == pytest.approx([32**0.5, 8, 96**0.5], rel=1e-3)
