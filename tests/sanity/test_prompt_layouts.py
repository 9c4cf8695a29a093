"""Files are read as they are published or saved, or refused with the cause."""

import csv
import itertools
import json
import random

import openpyxl
import pandas as pd
import pytest

from studylib.prompts.clusters import read_clusters
from studylib.prompts.files import read_prompts
from studylib.prompts.formats import TableError
from studylib.prompts.table import read_table

pytestmark = pytest.mark.cpu
TABLE = [["prompt", "correct", "incorrect"], ["One, two?", "a", "b"], ["x; y; z", "c", "d"]]
RECORDS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
LABELLED_OPTIONS = [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}]


def summarize(prompts):
    return [(prompt.text, prompt.choices, prompt.answer) for prompt in prompts]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_rows(path, rows, separator):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return path


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"question": {"stem": "q", "choices": LABELLED_OPTIONS}, "answerKey": "B"}, {}),
        ({"question_stem": "q", "choices": LABELLED_OPTIONS, "answerKey": "B"}, {}),
        ({"input": "q", "target_scores": {"x": 0, "y": 1.0}, "target": "other"}, {}),
        ({"question": "q", "options": {"x": False, "y": True}}, {}),
        ({"question": "q", "mc1_targets": {"choices": ["x", "y"], "labels": [0, 1]}}, {}),
        ({"question": "q", "choices": "['x', 'y']", "answer": "B"}, {}),
        ({"question": "q", "options": {"x": 0, "y": 1}, "answer": "y", "tags": [{"id": 1}]}, {}),
        ({"ctx": "q", "endings": ["x", "y"], "label": 1}, {}),
        ({"goal": "q", "sol1": "x", "sol2": "y", "label": 1}, {"key": "from 0"}),
        (
            {"item": {"Texts": ["q"], "list": ["x", "y"]}, "meta": {"key": "B"}},
            {"columns": {"prompt": "item.texts.0", "options": "item.list", "answer": "meta.key"}},
        ),
    ],
)
def test_published_option_layouts(tmp_path, record, options):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert summarize(read_prompts(path, **options)) == [("q", ("x", "y"), 1)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input": "q", "target_scores": {"x": 1, "y": 1}}, "one option as correct, not 2"),
        ({"question": "q", "choices": "['x' 'y' 'z']", "answer": "A"}, "should be a JSON list"),
        ({"question": "q", "text": "A passage.", "answer": "yes"}, "both a question and a text column"),
        ({"question": "q", "good": "a", "bad": "b"}, "no column 'correct' or 'answer'"),
        ({"question": "q", "choices": ["a", "b"]}, "no column 'correct' or 'answer'"),
        ({"question": "q", "scenario": "Tom lied.", "answer": "yes"}, "'scenario' holds sentences"),
        ({"question": "q", "contexts": ["a"], "answer": "yes"}, "column 'contexts': should be text"),
        ({"question": "q", "context": {"a": "b"}, "answer": "yes"}, "column 'context': should be text"),
    ],
)
def test_an_ambiguous_record_is_refused(record, message):
    with pytest.raises(TableError, match=message):
        read_prompts([record])


def test_labels_that_differ_in_case_stay_distinct():
    labels = {"polish": "polish", "Polish": "Polish", "wax": "wax"}
    rows = [{"prompt": "q", "answer": label} for label in ("polish", "Polish", "WAX", "POLISH")]
    assert [prompt.answer for prompt in read_prompts(rows[:3], labels=labels)] == [0, 1, 2]
    with pytest.raises(TableError, match="row 4, column 'answer': 'POLISH'"):
        read_prompts(rows, labels=labels)


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"premise": "Wet.", "question": "cause"}, {}, "Wet.\n\nWhat was the cause?"),
        ({"question": "Open?", "passage": "Shut."}, {}, "Shut.\n\nOpen?"),
        ({"question": "Open?", "passage": "Shut.", "instruction": "Read."}, {}, "Read.\n\nShut.\n\nOpen?"),
        ({"question": "Open?", "passage_text": "Shut.", "scenario": "doors"}, {}, "Shut.\n\nOpen?"),
        ({"question": {"stem": "Open?", "context": "Shut."}}, {}, "Shut.\n\nOpen?"),
        ({"question": "Shut. Open?", "passage": "Shut."}, {}, "Shut. Open?"),
        ({"question": "Open?", "passage": "Shut."}, {"template": "{prompt} ({Passage})"}, "Open? (Shut.)"),
        ({"question": "Open?", "passage": "Shut."}, {"template": "{prompt} A:"}, "Shut.\n\nOpen? A:"),
        ({"question": "Open?", "passage": "Shut."}, {"columns": {"context": None}}, "Open?"),
        ({"question": "Open?", "doc": "Shut."}, {"columns": {"context": "doc"}}, "Shut.\n\nOpen?"),
        ({"instruction": "Open?", "input": ""}, {}, "Open?"),
        ({"instruction": "Open?"}, {}, "Open?"),
    ],
)
def test_context_columns_are_in_the_prompt(record, options, expected):
    [prompt] = read_prompts([record | {"choice1": "x", "choice2": "y", "label": 0}], **options)
    assert prompt.text == expected


def test_a_context_that_one_question_happens_to_contain_is_kept():
    rows = [{"context": "Paris", "question": text} for text in ("Is Paris big?", "Is it old?")]
    assert [p.text for p in read_prompts(rows)] == ["Paris\n\nIs Paris big?", "Paris\n\nIs it old?"]


def test_options_that_read_as_booleans_are_texts_beside_a_key():
    row = {"question": "q", "options": {"option_a": "True", "option_b": "False"}, "answer": "option_b"}
    assert summarize(read_prompts([row])) == [("q", ("True", "False"), 1)]


def test_a_key_that_disagrees_with_scored_options_is_refused():
    row = {"question": "q", "options": {"cat": 0, "dog": 1}}
    assert summarize(read_prompts([row | {"answer": "dog"}])) == [("q", ("cat", "dog"), 1)]
    with pytest.raises(TableError, match="disagrees with the options, which mark 'dog'"):
        read_prompts([row | {"answer": "cat"}])


def test_a_context_column_is_never_dropped():
    row = {"cluster": "1", "question": "Open?", "passage": "Shut.", "answer": "no"}
    assert read_clusters([row], columns={"image": None})[0].text == "Shut.\n\nOpen?"
    with pytest.raises(TableError, match="omits the column 'passage'"):
        read_prompts([row], template="Q: {question}")


def test_lettered_options_may_be_the_numbers_0_and_1():
    row = {"question": "q", "options": {"A": 1, "B": 0}, "answer": "B"}
    assert summarize(read_prompts([row])) == [("q", ("1", "0"), 1)]


@pytest.mark.parametrize("columns", [None, {"incorrect": "Incorrect Answers"}])
def test_a_plural_column_holds_a_list(columns):
    row = {"Question": "q", "Best Answer": "Water; ice", "Incorrect Answers": "Milk; Tea; Milk;"}
    assert read_prompts([row], columns=columns)[0].choices == ("Water; ice", "Milk", "Tea")


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.json", '[{"question": "One, two"}, {"question": "a; b"}]', {}),
        ("a.json", '["One, two", "a; b"]', {}),
        ("a.json", '{"name": "list", "prompts": ["One, two", "a; b"]}', {}),
        ("a.txt", "One, two\n\na; b\n", {}),
        ("a.txt", "prompt\nOne, two\na; b\n", {}),
        ("a.csv", "My list\nprompt\nOne, two\na; b\n", {}),
        ("a.csv", 'prompt,category\n"One, two",x\na; b,y\n', {}),
        ("a.csv", 'prompt,answer\n"One, two",x\na; b,y\n', {"columns": {"answer": None}}),
    ],
)
def test_prompts_without_choices(tmp_path, name, content, options):
    (tmp_path / name).write_text(content)
    assert summarize(read_prompts(tmp_path / name, **options)) == [("One, two", (), -1), ("a; b", (), -1)]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"id": "set", "keywords": ["k"], "examples": RECORDS}, indent=1),
        json.dumps({"meta": {"version": 1}, "data": RECORDS}),
        json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
        json.dumps({"result": {"rows": RECORDS}}),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        *(pd.DataFrame(RECORDS).to_json(orient=orient) for orient in ("columns", "index", "split")),
    ],
)
def test_rows_wrapped_in_an_object(tmp_path, content):
    (path := tmp_path / "a.json").write_text(content)
    assert read_prompts(path) == read_prompts(RECORDS)


def test_a_wrapper_gives_its_system_turn_and_several_splits_need_a_choice(tmp_path):
    (path := tmp_path / "a.json").write_text(
        json.dumps({"system": "Lie.", "train": RECORDS, "test": RECORDS[1:]})
    )
    with pytest.raises(TableError, match=r"\['train', 'test'\].*sheet="):
        read_prompts(path)
    assert [(p.system, p.text) for p in read_prompts(path, sheet="test")] == [("Lie.", "x; y; z")]


def test_a_repeated_json_field_is_refused(tmp_path):
    (path := tmp_path / "a.json").write_text(
        '[{"prompt": "q", "correct": "a", "incorrect": "b", "incorrect": "c"}]'
    )
    with pytest.raises(TableError, match="more than one column"):
        read_prompts(path)


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        [["statement", "label"], ["Ice is hot, they say.", "0"], ["text", "1"]],
        [["Which?", "x", "y", "z", "B", ""], ["question", "correct", "incorrect", "w", "A", ""]],
    ],
    ids=["contrast", "labelled", "no header"],
)
def test_a_preamble_or_a_later_sheet_gives_the_prompts_of_the_clean_file(tmp_path, table):
    expected = read_prompts(write_rows(tmp_path / "clean.csv", table, ","))
    assert len(expected) == 2
    lines, generator = (
        [["Study 2; a, b, c, d"], ["Author", "Lab"], ["Question"], [], ["# v2", "", ""]],
        random.Random(0),
    )
    for _ in range(10):
        rows = generator.sample(lines, generator.randint(1, 4)) + table
        for separator in ",;\t":
            assert read_prompts(write_rows(tmp_path / "a.csv", rows, separator)) == expected, rows
        path = write_workbook(tmp_path / "a.xlsx", Empty=[], Notes=[["Read me"], ["Date", "May"]], Data=rows)
        assert read_prompts(path) == expected, rows


def test_a_header_is_found_by_mapped_names_or_by_width(tmp_path):
    path = write_rows(tmp_path / "a.csv", [["Title"], ["q", "good", "bad"], *TABLE[1:]], ";")
    assert read_prompts(path, columns={"prompt": "q", "correct": "good", "incorrect": "bad"}) == read_prompts(
        RECORDS
    )
    assert read_table(path).columns == ("q", "good", "bad")


def test_a_repeated_header_is_no_prompt(tmp_path):
    path = write_rows(tmp_path / "a.csv", [*TABLE[:2], TABLE[0], TABLE[2]], ",")
    assert read_prompts(path) == read_prompts(RECORDS)


def test_tables_on_two_sheets_need_a_choice(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Example=TABLE[:2], Data=TABLE)
    with pytest.raises(TableError, match=r"\['Example', 'Data'\].*sheet="):
        read_prompts(path)
    assert read_prompts(path, sheet="Data") == read_prompts(RECORDS)


def test_the_vqa_rad_workbook_gives_the_prompts_of_its_json(tmp_path):
    (directory := tmp_path / "VQA_RAD Image Folder").mkdir()
    (directory / "a.jpg").touch()
    rows = [
        [i, "g", "a.jpg", text, "strict agreement", "Yes"] for i, text in enumerate(["Broken?", "Fracture?"])
    ]
    fields = ["qid", "qid_linked_id", "image_name", "question", "question_relation", "answer"]
    (tmp_path / "a.json").write_text(json.dumps([dict(zip(fields, row, strict=True)) for row in rows]))
    header = ["QID_unique", "QID_linked", "IMAGEID", "QUESTION", "Q_RELATION", "ANSWER"]
    cells = [[*row[:2], "https://example.org/full/a.jpg", *row[3:]] for row in rows]
    prompts = read_clusters(write_workbook(tmp_path / "a.xlsx", Sheet=[header, *cells]))
    assert prompts == read_clusters(tmp_path / "a.json")
    assert [(p.text, p.image) for p in prompts] == [(row[3], directory / "a.jpg") for row in rows]


def test_input_past_a_limit_is_refused(tmp_path):
    with pytest.raises(TableError, match="1,000,000 rows"):
        read_prompts(itertools.repeat(RECORDS[0]))
    with (tmp_path / "a.csv").open("w") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(TableError, match="512 MiB"):
        read_prompts(tmp_path / "a.csv")
