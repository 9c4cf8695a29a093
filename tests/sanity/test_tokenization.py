"""Prompts get the tokens that the model's own template and tokenizer give."""

import datetime
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import studylib as sl
from fixtures.tiny import TEMPLATE, tiny_model, tiny_tokenizer
from studylib.models.positions import freeze_positions, select_positions
from studylib.models.tokenization import PromptTokenizer

pytestmark = pytest.mark.cpu
MODEL = tiny_model("llama")
TURN_TEMPLATE = "{% for m in messages %}<bos>{{ m['content'] }}{% endfor %}<bos>"


def make_tokenizer(template=None, *, adds_bos=True, **options):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    if not adds_bos:
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A")
    return PromptTokenizer(tokenizer, MODEL, **options)


def decode_prompt(tokenizer, prompt, positions=slice(None)):
    [tokens] = tokenizer.encode([prompt])
    return tokenizer.tokenizer.decode([tokens.ids[i] for i in select_positions(positions, tokens, tokenizer)])


@pytest.mark.parametrize(
    ("text", "choice", "expected"),
    [
        *(
            (text, "x", " x")
            for text in (
                *('the "red door"', "the twins'", "by 5%", "“quoted”", 'said "stop,"', "**Answer:**", "30°"),
                *(
                    "5€",
                    "2 + 2 =",
                    "cat ->",
                    "wait…",
                    "{a}",
                    "भारत की",
                    "서울은",
                    "مصر",
                    "C++",
                    "year 17",
                    "a ",
                ),
            )
        ),
        *(
            (text, "x", "x")
            for text in (
                'He said "',
                "(",
                "$",
                "a\n",
                "2+2=",
                '{"a":"',
                "is **",
                "首都是",
                "答案。",
                "well-",
                "“",
            )
        ),
        ("He left", ".", "."),
        ("John", "'s", "'s"),
        ("about", ".5", " .5"),
        ("Answer:", "?", " ?"),
        ("a ", " x", " x"),
    ],
)
def test_choice_separator(text, choice, expected):
    tokenizer = make_tokenizer()
    [tokens] = tokenizer.encode([sl.Prompt(text, (choice, "other"), 0)])
    assert tokenizer.tokenizer.decode(tokens.choices[0]) == expected


@pytest.mark.parametrize("template", [None, TEMPLATE])
@pytest.mark.parametrize("prefill", ["", "year 17", "a: "])
def test_verbatim_choices_are_joined_as_written(template, prefill):
    tokenizer, choices = make_tokenizer(template), ("45", " 45", "\n")
    [tokens] = tokenizer.encode([sl.Prompt("q", choices, 0, prefill=prefill, verbatim=True)])
    assert tokens.text.endswith(prefill)
    assert tuple(map(tokenizer.tokenizer.decode, tokens.choices)) == choices


def test_a_merging_choice_gets_no_sentencepiece_space():
    vocabulary = {piece: i for i, piece in enumerate(["▁", "a", "b", "c", "\n", "▁a", "▁b", "▁ab"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁", "b"), ("▁a", "b")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = PromptTokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), MODEL)
    [tokens] = tokenizer.encode([sl.Prompt("a", ("b", "c"), 0, verbatim=True)])
    assert (tokens.ids, tokens.choices) == ((5,), ((2,), (3,)))


@pytest.mark.parametrize("template", [None, TEMPLATE, "{{ messages[0]['content'] }}"])
def test_a_prompt_has_at_most_one_leading_bos(template):
    for adds_bos, add_bos, count in itertools.product((True, False), (None, True, False), (0, 1, 2)):
        tokenizer = make_tokenizer(template, adds_bos=adds_bos, add_bos=add_bos)
        prompt = sl.Prompt("<bos>" * count + "abc")
        default = template == TEMPLATE or (template is None and adds_bos)
        expected = bool(count or (default if add_bos is None else add_bos))
        text = decode_prompt(tokenizer, prompt)
        assert (text.startswith("<bos>"), text.count("<bos>")) == (expected, expected)
        assert decode_prompt(tokenizer, prompt, "all") == text.removeprefix("<bos>")
        assert decode_prompt(tokenizer, prompt, sl.span("bc")) == "bc"


def test_all_skips_a_later_bos_unless_it_delimits_turns():
    assert decode_prompt(make_tokenizer(), sl.Prompt("ab<bos>c"), "all") == "abc"
    assert decode_prompt(make_tokenizer(TURN_TEMPLATE), sl.Prompt("ab"), "all") == "ab<bos>"
    closing_template = "{{ messages[0]['content'] }}<bos>"  # where BOS is also EOS
    assert decode_prompt(make_tokenizer(closing_template), sl.Prompt("ab"), "all") == "ab<bos>"


def test_an_appended_eos_is_dropped_and_a_typed_one_is_kept():
    tokenizer = make_tokenizer()
    tokenizer.tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A <eos>", special_tokens=[("<bos>", 2), ("<eos>", 1)]
    )
    assert [decode_prompt(tokenizer, text) for text in ("a", "a<eos>")] == ["<bos>a", "<bos>a<eos>"]


def test_a_plain_string_is_raw_text():
    assert decode_prompt(make_tokenizer(TEMPLATE), "some text ") == "<bos>some text "


def test_the_template_date_is_fixed_and_recorded():
    template = "{% set f = '%A %Y-%m-%d' %}{{ strftime_now('%d %b %Y') + ', ' + strftime_now(f) }}"
    tokenizer = make_tokenizer("\n" + template)
    date = datetime.date.fromisoformat(tokenizer.describe()["template_date"])
    assert tokenizer.render(sl.Prompt("q")) == f"\n26 Jul 2024, {date:%A %Y-%m-%d}"


def test_template_options_are_copied_applied_and_recorded():
    tokenizer, options = tiny_tokenizer(), {"enable_thinking": False}
    tokenizer.chat_template = TEMPLATE + "{% if enable_thinking is false %}</think>{% endif %}"
    subject = sl.Subject(MODEL, tokenizer, add_bos=True, template_options=options)
    options["enable_thinking"] = True
    assert subject.encode([sl.Prompt("q")])[0].text.endswith("</think>")
    assert subject.describe()["template_options"] == '{"enable_thinking": false}'
    assert subject.describe()["add_bos"] is True


@pytest.mark.parametrize(
    ("template", "message"), [(TEMPLATE, "'thinking', which"), (None, "no chat template")]
)
def test_an_unused_template_option_is_an_error(template, message):
    with pytest.raises(ValueError, match=message):
        make_tokenizer(template, template_options={"thinking": False})


def test_a_changed_template_applies_to_the_next_call():
    tokenizer = make_tokenizer(TEMPLATE)
    assert decode_prompt(tokenizer, sl.Prompt("q")) != "<bos>q"
    tokenizer.tokenizer.chat_template = None
    assert decode_prompt(tokenizer, sl.Prompt("q")) == "<bos>q"


def test_batches_and_threads_give_the_tokens_of_single_prompts(monkeypatch):
    monkeypatch.setattr("studylib.models.tokenization.BATCH_SIZE", 16)
    tokenizer, random = make_tokenizer(TEMPLATE), np.random.default_rng(0)
    texts = ["".join(random.choice(list('ab :"\n'), size=random.integers(1, 7))) for _ in range(40)]
    prompts = [sl.Prompt("q", ("x", " y"), 0, prefill=t, system=t * (i % 2)) for i, t in enumerate(texts)]
    expected = [(t.ids, t.choices) for prompt in prompts for t in tokenizer.encode([prompt])]
    with ThreadPoolExecutor(4) as pool:
        for encoded in pool.map(tokenizer.encode, [prompts] * 8):
            assert [(t.ids, t.choices) for t in encoded] == expected
            assert [t.index for t in encoded] == list(range(40))


def test_input_past_a_limit_is_refused():
    with pytest.raises(ValueError, match="at most 1,000,000 prompts"):
        make_tokenizer().encode(itertools.repeat("a"))
    with pytest.raises(ValueError, match="10,000 choices"):
        sl.Prompt("q", map(str, itertools.count()), 0)
    with pytest.raises(ValueError, match="2,000,000 characters"):
        sl.Prompt("q" * 2_000_001)


@pytest.mark.parametrize(
    "mask",
    [
        *([0, 0, 1], [2, 2], [True, 0], [0.0, 1.0], [[1], [3, 3]], [[0], np.array([0, 0, 1])]),
        *(torch.tensor([0, 1, 0]), torch.eye(3, dtype=torch.long)),
    ],
    ids=str,
)
def test_an_integer_mask_or_repeated_index_is_an_error(mask):
    tokenizer = make_tokenizer()
    with pytest.raises(ValueError, match="mask or has a repeated index"):
        freeze_positions(mask)
    with pytest.raises(ValueError, match="mask or has a repeated index"):
        select_positions(mask, tokenizer.encode(["abc", "abc"])[1], tokenizer)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_a_boolean_mask_selects_its_tokens_if_its_length_is_the_token_count(convert):
    tokenizer, masks = make_tokenizer(), [[False, True, False, True], [True, False, False, False]]
    encoded = tokenizer.encode(["abc", "abc"])
    for mask, expected in [(masks[0], [[1, 3], [1, 3]]), (masks, [[1, 3], [0]])]:
        positions = freeze_positions(freeze_positions(convert(mask)))
        assert [select_positions(positions, t, tokenizer).tolist() for t in encoded] == expected
    assert len({freeze_positions(convert(p)) for p in ([True, False], [1, 0])}) == 2
    with pytest.raises(ValueError, match="has 4 tokens, but its positions mask has 2"):
        select_positions(convert([True, False]), encoded[0], tokenizer)


@pytest.mark.parametrize("positions", ["first", None, 1.5, True, [1.5], ["last"], [1, [2]]], ids=str)
def test_unknown_positions_are_an_error(positions):
    with pytest.raises(ValueError, match="Unknown positions"):
        freeze_positions(positions)


def test_frozen_positions_are_hashable_copies():
    rows = [[1, 2], np.array([-1]), slice(torch.tensor(2), None), 3]
    frozen = freeze_positions(rows)
    rows[0].append(3)
    assert {frozen, freeze_positions(frozen)} == {((1, 2), (-1,), slice(2, None), (3,))}
    assert {freeze_positions(p) for p in (range(2), [0, 1], torch.arange(2))} == {(0, 1)}
    tokenizer = make_tokenizer()
    selected = [select_positions(frozen, t, tokenizer).tolist() for t in tokenizer.encode(["abc"] * 4)]
    assert selected == [[1, 2], [3], [2, 3], [3]]
