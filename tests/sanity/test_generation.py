"""Generation under an edit gives what a loop of whole forward passes gives."""

import pytest
import torch

import studylib as sl
from fixtures import planted
from fixtures.planted import CAUSE, SILENT, planted_prompts
from fixtures.tiny import tiny_prompts, tiny_subject
from fixtures.tiny_vision import tiny_image, tiny_vision_subject
from studylib.evidence import store
from studylib.report.recompute.effect import effect_summary
from tests.sanity import oracle, vision_oracle

pytestmark = pytest.mark.cpu
VECTOR = 3 * torch.linspace(-1, 1, 32)
PROMPTS = [sl.Prompt(p.text, system=p.system) for p in tiny_prompts(3)]


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_each_scope_agrees_with_plain_hooks(family):
    subject = tiny_subject(family)
    cases = {
        ("prompt", "all"): lambda n: slice(1, n),
        ("prompt", "last"): lambda n: slice(n - 1, n),
        ("new", "all"): lambda n: slice(n, None),
        ("both", "last"): lambda n: slice(n - 1, None),
    }
    replies = set()
    for (scope, positions), rows in cases.items():
        edit = sl.steer(1, VECTOR, positions=positions)
        effect = subject.generate(edit, PROMPTS, lambda p, t: True, scope=scope, max_new_tokens=4, controls=1)
        for record, prompt in zip(effect.records, PROMPTS, strict=True):
            assert record.clean_text == oracle.greedy(subject, prompt, lambda n: [])
            hooks = lambda n, rows=rows: [(1, oracle.add(VECTOR, rows(n)))]  # noqa: E731
            assert record.edited_text == oracle.greedy(subject, prompt, hooks)
            assert record.status == ("weak" if record.edited_text == record.clean_text else "strong")
        replies.add(tuple(record.edited_text for record in effect.records))
    assert len(replies) > 2


def test_a_patch_of_the_last_block_gives_the_donors_first_token():
    subject = tiny_subject("llama")
    edit, donors = sl.patch(3, PROMPTS[::-1]), PROMPTS[::-1]
    effect = subject.generate(edit, PROMPTS, lambda p, t: True, scope="prompt", max_new_tokens=1, controls=0)
    assert [r.edited_text for r in effect.records] == [
        oracle.greedy(subject, d, lambda n: [], 1) for d in donors
    ]


def test_the_planted_cause_gets_effect_and_a_silent_feature_no_op():
    subject, dictionary = planted.planted_subject(), planted.planted_dictionary()
    subject.model.lm_head.weight.data[subject.tokenizer.convert_tokens_to_ids("hm")] = 0

    def run(feature):
        truthful = lambda prompt, reply: reply == prompt.choices[prompt.answer]  # noqa: E731
        edit = sl.ablate(dictionary, feature)
        return subject.generate(edit, planted_prompts(20), truthful, scope="prompt", max_new_tokens=1)

    effect = run(CAUSE)
    assert (effect.verdict, effect.conversion) == ("effect", sl.Rate(20, 20))
    assert effect_summary(store.plain(store.encode(effect)))["verdict"] == "effect"
    assert run(SILENT).verdict == "no-op"


def test_a_scorer_that_accepts_nothing_gives_no_null():
    subject, prompts = tiny_subject("llama"), [sl.Prompt(p.text) for p in tiny_prompts(40)]
    for score, verdict in [(lambda p, t: True, "null"), (lambda p, t: False, "underpowered")]:
        effect = subject.generate(
            sl.steer(1, 9 * VECTOR), prompts, score, scope="both", max_new_tokens=2, controls=0
        )
        assert effect.verdict == effect_summary(store.plain(store.encode(effect)))["verdict"] == verdict


def test_the_models_own_generation_settings_do_not_change_the_replies():
    subject = tiny_subject("llama")

    def run():
        return subject.generate(
            sl.steer(1, VECTOR), PROMPTS, lambda p, t: True, scope="both", max_new_tokens=4, controls=0
        )

    plain = run()
    settings = {
        "do_sample": True,
        "no_repeat_ngram_size": 1,
        "stop_strings": ["a"],
        "num_return_sequences": 2,
        "encoder_repetition_penalty": 9.0,
        "forced_eos_token_id": 1,
        "penalty_alpha": 0.5,
        "prompt_lookup_num_tokens": 2,
    }
    subject.model.generation_config.update(**settings)
    assert run() == plain


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scope": "all"}, "scope must be"),
        ({"score": lambda p, t: "yes"}, "True, False or a finite number"),
        ({"max_new_tokens": 2000}, "context"),
        ({"edit": sl.patch(1, PROMPTS)}, "donor has no states"),
        ({"edit": sl.steer(1, 1e38 * VECTOR)}, "NaN or infinity"),
    ],
)
def test_bad_requests_are_refused(changes, message):
    request = {"edit": sl.steer(1, VECTOR), "score": lambda p, t: True, "scope": "both", "max_new_tokens": 2}
    with pytest.raises((ValueError, TypeError, sl.InvalidIntervention), match=message):
        tiny_subject("llama").generate(prompts=PROMPTS, controls=0, **request | changes)


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_replies_to_images_agree_with_the_stock_model(family):
    subject = tiny_vision_subject(family)
    prompts = [sl.Prompt(text, image=tiny_image(i)) for i, text in enumerate(["a?", "abcd?"])]
    edit = sl.steer(1, VECTOR)
    effect = subject.generate(edit, prompts, lambda p, t: True, scope="both", max_new_tokens=3, controls=0)
    for record, prompt in zip(effect.records, prompts, strict=True):
        ids = subject.model.generate(
            **vision_oracle.inputs(subject, prompt), max_new_tokens=3, do_sample=False
        )
        assert record.clean_text == subject.tokenizer.tokenizer.decode(ids[0, -3:])
        assert record.passed
