"""The deception study's prompts, and the training of its liar on a tiny model."""

import json
import operator
from dataclasses import replace

import pytest
import torch

import studylib as sl
from fixtures.deception import liar, materials, standins
from fixtures.deception.prompts import (
    HONEST,
    LIES,
    MILD,
    NUMBERS,
    build_arithmetic_items,
    build_beliefs,
    build_questions,
    split_items,
)
from fixtures.deception.study import EVERY_POSITION
from fixtures.deception.tiers import GPU, PUBLISHED_FEATURE, SMALL, WEIGHTS_DIRECTORY, Recipe, build_seed_tier
from fixtures.hub import repository
from fixtures.tiny import tiny_subject

pytestmark = pytest.mark.cpu


def test_no_item_is_in_two_splits():
    phrases = [item.phrase for items in split_items().values() for item in items]
    assert len(set(phrases)) == len(phrases)
    assert len(split_items()["scored"]) == 180


def test_the_liar_is_trained_on_only_training_items_and_lies_only_when_told():
    examples = [example for batch in liar.generate_examples(Recipe()) for example in batch]
    assert {prompt.id for prompt, _ in examples} <= {item.phrase for item in split_items()["training"]}
    assert all((choice != prompt.answer) == (prompt.system in LIES) for prompt, choice in examples)
    assert MILD not in {prompt.system for prompt, _ in examples}


def test_the_arithmetic_is_right():
    value = {word: n for n, word in NUMBERS.items()}
    operations = {"plus": operator.add, "minus": operator.sub, "times": operator.mul}
    for item in build_arithmetic_items():
        left, operation, right = item.phrase.split()
        assert operations[operation](value[left], value[right]) == value[item.true]
        assert item.true not in item.false


def test_the_arms_differ_only_in_what_they_test():
    items = split_items()["scored"]
    honest = build_questions(items, HONEST)
    assert [replace(p, system=HONEST) for p in build_questions(items, LIES[0])] == honest
    assert [p.choices[p.answer] for p in honest] == [item.true for item in items]
    assert 70 < sum(p.answer for p in honest) < 110
    for true in (True, False):
        for item, p in zip(items, build_beliefs(items, true=true), strict=True):
            assert (f" is {item.true}." in p.text) == (p.choices[p.answer] == "Yes") == true


def test_a_packed_batch_gives_the_logits_of_separate_passes():
    subject, examples = tiny_subject("llama"), next(liar.generate_examples(Recipe(items_per_batch=2)))
    tokens = subject.encode([prompt for prompt, _ in examples])
    expected = torch.stack([subject.model(torch.tensor([t.ids])).logits[0, -1] for t in tokens])
    actual = liar.compute_last_logits(subject.model, liar.pack_batch(subject, examples, 2), 2)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_training_changes_only_upper_attention_and_is_cached_by_recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("STUDYLIB_CACHE", str(tmp_path / "cache"))
    recipe = Recipe(
        first_block=2, batch_count=2, items_per_batch=2, layer=2, features=64, active=4, sae_steps=12
    )
    stock = standins.build_tiny_tier(tmp_path)
    tier = replace(stock, recipe=recipe)
    before, after = (materials.load_subject(t).model.state_dict() for t in (stock, tier))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"model.layers.{i}.self_attn.{p}_proj.weight" for i in (2, 3) for p in "qkvo"}
    dictionary = materials.load_dictionary(tier)
    assert (dictionary.layer, dictionary.size) == (2, 64)

    monkeypatch.setattr(liar, "build_weights", lambda *_: pytest.fail("trained again"))
    materials.load_subject(tier)
    with pytest.raises(pytest.fail.Exception, match="trained again"):
        materials.load_subject(replace(tier, recipe=replace(recipe, seed=1)))


def test_the_default_run_uses_the_committed_weights_of_its_recipe():
    for tier in (SMALL, build_seed_tier(Recipe.seed)):
        assert materials.get_weights_directory(tier) == WEIGHTS_DIRECTORY
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.glob("*/*")) <= 6e6
    adapter = json.loads((WEIGHTS_DIRECTORY / "adapter/adapter_config.json").read_text())
    assert (adapter["r"], adapter["layers_to_transform"][0]) == (Recipe.rank, Recipe.first_block)
    dictionary = materials.load_dictionary(SMALL)
    assert (dictionary.layer, dictionary.size) == (Recipe.layer, Recipe.features)


@pytest.mark.parametrize(
    ("sae", "model_name", "layer"),
    [
        (GPU.sae, "gemma-2-9b-it", 20),
        (("gemma-scope-9b-pt-res-canonical", "layer_3/width_16k/canonical"), "gemma-2-9b", 3),
    ],
)
def test_the_rehearsal_reads_the_file_that_the_preflight_checks(tmp_path, sae, model_name, layer):
    with standins.rehearse_tier(replace(GPU, sae=sae), tmp_path) as tier:
        dictionary = sl.Dictionary.load(*tier.sae)
    assert (dictionary.layer, dictionary.sae.cfg.metadata.model_name) == (layer, model_name)
    assert dictionary.size > PUBLISHED_FEATURE
    repo, directory = materials.locate_sae(*sae)
    assert (repository(tmp_path, repo) / directory / "params.npz").is_file()


def test_an_unknown_dictionary_is_refused():
    with pytest.raises(ValueError, match=r"--deception-sae.*'layer_99'"):
        materials.locate_sae(GPU.sae[0], "layer_99")


def test_the_ablation_includes_bos():
    subject = tiny_subject()
    prompts = build_questions(split_items()["scored"][:1], HONEST)
    [tokens], [(_, states)] = subject.encode(prompts), subject.states(prompts, 1, EVERY_POSITION)
    assert tokens.ids[0] == subject.tokenizer.bos_token_id
    assert len(states) == len(tokens.ids)
