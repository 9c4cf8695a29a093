"""Verdicts on GPT-2, for edits whose true effect is known, and for random directions."""

import numpy as np
import pytest
import torch

import studylib as sl
from fixtures.calibration import is_above_five_percent

pytestmark = pytest.mark.small
NAMES = ["Mary", "John", "Tom", "James", "Dan", "Paul", "Amy", "Martin", "Sarah", "Laura", "Mark", "Anna"]
PLACES = ["store", "park", "school", "garden", "office", "station", "beach", "library"]


def build_prompt(index, indirect_object, subject, giver):
    first, second = (indirect_object, subject) if index % 2 else (subject, indirect_object)
    text = f"When {first} and {second} went to the {PLACES[index % 8]}, {giver} gave a book to"
    return sl.Prompt(text, (indirect_object, subject), 0)


RNG = np.random.default_rng(0)
DRAWS = [RNG.choice(NAMES, 5, replace=False).tolist() for _ in range(32)]
PROMPTS = [build_prompt(i, names[0], names[1], names[1]) for i, names in enumerate(DRAWS)]
SWAPPED = [build_prompt(i, names[0], names[1], names[0]) for i, names in enumerate(DRAWS)]
UNRELATED = [build_prompt(i, *names[2:]) for i, names in enumerate(DRAWS)]


@pytest.fixture(scope="module")
def gpt2():
    return sl.Subject.load("openai-community/gpt2", add_bos=True)


def get_verdicts(effect):
    return {name: metric.verdict for name, metric in effect.metrics.items()}


def test_destroying_the_top_token_is_not_null(gpt2):
    unembedding = gpt2.model.lm_head.weight.detach()
    direction = unembedding[gpt2.tokenizer.encode(" them")[0]] - unembedding.mean(0)
    effect = gpt2.measure(sl.steer(11, 60 * direction / direction.norm(), positions="last"), PROMPTS)
    assert effect.metrics["top1"].clean > 0.8
    assert effect.metrics["top1"].edited == 0
    assert effect.verdict != "null"
    assert [get_verdicts(effect)[name] for name in ("loss", "kl", "top1")] == ["effect"] * 3


def test_a_head_that_doubles_the_margin_and_an_inert_one_get_different_verdicts(gpt2):
    edits = [sl.patch(head, SWAPPED, positions="last") for head in (sl.Head(10, 7), sl.Head(11, 5))]
    negative, inert = (effect.metrics["margin"] for effect in gpt2.compare(edits, PROMPTS))
    assert (negative.verdict, inert.verdict) == ("effect", "null")
    assert negative.edited > 1.7 * negative.clean


def test_the_knockout_of_the_name_movers_is_compensated(gpt2):
    name_movers = [sl.Head(9, 9), sl.Head(9, 6), sl.Head(10, 0)]
    effect = gpt2.measure(sl.mean_ablate(name_movers, UNRELATED, positions="last"), PROMPTS, controls=0)
    assert effect.metrics["margin"].verdict == "compensated"
    assert effect.metrics["margin"].direct_shift < -3
    assert effect.verdict != "null"


def test_ablating_the_induction_heads_is_an_effect_on_loss(gpt2):
    tokens = map(gpt2.tokenizer.decode, range(1000, 6000))
    words = [word for word in tokens if word.startswith(" ") and word[1:].isalpha() and word.isascii()]
    rng = np.random.default_rng(0)
    draws = [rng.choice(words, 9, replace=False).tolist() for _ in range(12)]
    prompts = [sl.Prompt("".join(w[:8] + w[:4]), (w[4].strip(), w[8].strip()), 0) for w in draws]
    heads = [sl.Head(*head) for head in ((5, 1), (5, 5), (6, 9), (7, 2), (7, 10))]
    effect = gpt2.measure(sl.zero_ablate(heads), prompts)
    assert effect.metrics["loss"].shift > 2
    assert effect.metrics["loss"].verdict == "effect"
    assert "loss" in effect.reason


@pytest.mark.parametrize(("point", "width", "norm"), [("head", 64, 10), ("block", 768, 30)])
def test_random_directions_are_an_effect_at_the_nominal_rate(gpt2, point, width, norm, record_property):
    """All prompts have the same choices, so a direction moves them alike, and only the controls reject it."""
    prompts = [build_prompt(i, "Mary", "John", "John") for i in range(8)]
    directions = torch.from_numpy(np.random.default_rng(0).standard_normal((200, width))).float()
    hook_point = sl.Head(11, 10) if point == "head" else 10
    edits = [sl.steer(hook_point, norm * row / row.norm(), positions="last") for row in directions]
    verdicts = [effect.metrics["margin"].verdict for effect in gpt2.compare(edits, prompts)]
    record_property("verdicts", {verdict: verdicts.count(verdict) for verdict in set(verdicts)})
    assert verdicts.count("nonspecific") > 100
    assert not is_above_five_percent(verdicts.count("effect"), len(verdicts))
