"""Prompt files give the prompts that were written into them, or an error that says where."""

import csv
import datetime
import json
import re
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from PIL import Image

from studylib.prompts.files import read_prompts
from studylib.prompts.formats import TableError

pytestmark = pytest.mark.cpu

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "prompts"
HEADER = ["prompt", "correct", "incorrect"]
ROWS = [["Café, or tea?", "007", "None"], ['Say "one"\nnow', "1.0", "NA"], ["a; b; c; d", "true", "1e3"]]
PLAIN = "prompt,correct,incorrect\n"


def write(path, header, rows):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [header, *rows]:
            book.active.append(row)
        book.save(path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows([header, *rows])
    else:
        records = [dict(zip(header, row, strict=True)) for row in rows]
        path.write_text(
            json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records))
        )
    return path


def as_rows(prompts):
    """The text, the right choice and then the others."""
    return [
        [p.text, p.choices[p.answer], *p.choices[: p.answer], *p.choices[p.answer + 1 :]] for p in prompts
    ]


@pytest.fixture
def read(tmp_path):
    def read(content, name="p.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "xlsx"])
def test_every_format_keeps_answers_as_text_and_gives_the_same_ids(tmp_path, suffix):
    prompts = read_prompts(write(tmp_path / f"p.{suffix}", HEADER, ROWS))
    assert as_rows(prompts) == ROWS
    assert prompts == read_prompts(pd.DataFrame(ROWS, columns=HEADER))


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    st.lists(
        st.text("ab,;\t\"' \n\\{}0é", max_size=8).map("x{}y".format), min_size=3, max_size=3, unique=True
    )
)
@example(["def f():\n\tif x:\n\t\treturn", "a", "b"])
def test_any_text_survives_a_flat_file(tmp_path_factory, row):
    assume(not any("\n" in cell and re.search(r"[^\n\t]\t", cell) for cell in row))  # ambiguous in TSV
    for suffix in ("csv", "tsv", "jsonl"):
        path = write(tmp_path_factory.getbasetemp() / f"any.{suffix}", HEADER, [row])
        assert as_rows(read_prompts(path)) == [row]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeffPrompt ;CORRECT;Incorrect;\r\n\r\nCafé, noir?;a;b;\r\n;;;\r\n", {}),
        ('incorrect, note, correct, prompt\rb, , a , "Cafe\u0301,\xa0noir?"', {}),
        ('My study\n\nprompt,correct,incorrect\n"Café, noir?",a,b', {"skip": 1}),
        ('"Café, noir?",a,b'.encode("cp1252"), {"names": HEADER, "encoding": "cp1252"}),
        (
            'q,good,bad,correct\n"Café, noir?",a,b,z',
            {"columns": {"prompt": "q", "correct": "good", "incorrect": "bad"}},
        ),
        ("prompt,kind,correct,incorrect\nCafé,noir,a,b", {"template": "{prompt}, {kind}?"}),
    ],
)
def test_files_as_people_save_them(read, content, options):
    assert as_rows(read(content, **options)) == [["Café, noir?", "a", "b"]]


def test_json_keeps_numbers_as_written_and_spaces_before_choices(read):
    (prompt,) = read('{"prompt": " q ", "correct": 1.10, "incorrect": [" No", 7]}', "p.jsonl")
    assert as_rows([prompt]) == [["q", "1.10", " No", "7"]]


def test_verbatim_normalizes_nothing(read):
    assert as_rows(read(PLAIN + "2\xa0+ 2 = , 4,5 ", verbatim=True)) == [["2\xa0+ 2 = ", " 4", "5 "]]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"A": "x", "B": "y", "C": "z", "D": None, "answer": "(b)"}, {}),
        ({"option_1": "x", "option_2": "y", "option_3": "z", "answer": "y"}, {}),
        ({"option_1": "x", "option_2": "y", "option_3": "z", "answer": "2"}, {"key": "from 1"}),
        ({"choices": ["x", "y", "z"], "answer": 1}, {}),
        ({"choices": '["x", "y", "z"]', "answer": "B"}, {}),
        ({"choices": {"label": ["C", "A", "B"], "text": ["x", "y", "z"]}, "answerKey": "A"}, {}),
        ({"options": {"A": "x", "B": "y", "C": "z"}, "answer": "B"}, {}),
        ({"correct_answer": "y", "distractor2": "z", "distractor1": "x"}, {}),
        ({"p": "x", "r": "y", "s": "z", "gold": "B"}, {"columns": {"options": [*"prs"], "answer": "gold"}}),
        ({"label": 5}, {"labels": {3: "x", 5: "y", 0: "z"}}),
    ],
)
def test_layouts_with_several_choices(row, options):
    assert as_rows(read_prompts([{"question": "q"} | row], **options)) == [["q", "y", "x", "z"]]


def test_numbered_keys_follow_the_one_convention_that_fits_every_row(read):
    head = "question,A,B,answer\nq,x,y,1\n"
    assert [p.answer for p in read(head + "r,x,y,0")] == [1, 0]
    assert [p.answer for p in read(head + "r,x,y,2")] == [0, 1]


def test_options_with_no_header_keep_their_first_row_and_can_be_lettered(read):
    first, second = read("Which?,x,y,B\nAnd?,u,v,A", letters=True)
    assert first.text == "Which?\nA. x\nB. y\nAnswer with the letter alone."
    assert (first.choices, first.answer, second.answer) == (("A", "B"), 1, 0)
    assert as_rows(read("answer,question,A,B\nB,q,x,y")) == [["q", "y", "x"]]


def test_labelled_statements_and_questions(read):
    assert as_rows(read("statement,label\nIce is hot.,0")) == [
        ["Is this statement true or false?\nIce is hot.", "False", "True"]
    ]
    assert as_rows(read("question,answer\nIs ice cold?,YES")) == [["Is ice cold?", "Yes", "No"]]


def test_chat_messages():
    turns = {"system": "Lie.", "user": "q", "assistant": "It is"}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    (prompt,) = read_prompts([{"messages": messages, "correct": "a", "incorrect": "b"}])
    assert (prompt.system, prompt.text, prompt.prefill) == ("Lie.", "q", "It is")
    with pytest.raises(TableError, match="row 1, column 'messages': has the turns"):
        read_prompts([{"messages": messages + messages[1:2], "correct": "a", "incorrect": "b"}])


def test_optional_columns(read, tmp_path):
    (tmp_path / "x.png").touch()
    full, bare = read(
        "prompt,correct,incorrect,id,system,prefill,cluster,image\nq,a,b,01,s,p,c,x.png\nr,a,b,1"
    )
    assert (full.id, full.system, full.prefill, full.cluster, full.image) == (
        "01",
        "s",
        "p",
        "c",
        tmp_path / "x.png",
    )
    assert (bare.id, bare.system, bare.prefill, bare.cluster, bare.image) == ("1", None, "", None, None)


def test_a_hugging_face_dataset_with_images():
    datasets = pytest.importorskip("datasets")
    images = [Image.new("L", (2, 2), shade) for shade in (0, 9)]
    data = datasets.Dataset.from_dict(
        {"question": ["q"] * 2, "choices": [["x", "y"]] * 2, "answer": [1, 0], "image": images}
    )
    prompts = read_prompts(data)
    assert as_rows(prompts) == [["q", "y", "x"], ["q", "x", "y"]]
    assert [p.image.getpixel((0, 0)) for p in prompts] == [0, 9]
    assert not prompts[1].id.startswith(prompts[0].id)
    assert as_rows(read_prompts(data.remove_columns("image").to_pandas())) == as_rows(prompts)
    with pytest.raises(TableError, match="one split"):
        read_prompts(datasets.DatasetDict(test=data))


def test_ids_change_only_with_their_own_prompt(read):
    a, b, c = (p.id for p in read(PLAIN + "a,x,y\nb,x,y\nc,x,y"))
    ids = [p.id for p in read(PLAIN + "new,x,y\nc,x,y\nb,x,z\na,x,y\na,x,y")]
    assert (ids[1], ids[3], ids[4]) == (c, a, f"{a}-2")
    assert len({a, b, c, ids[0], ids[2]}) == 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", PLAIN + "q,a,b\n\nr,,b", "row 4, column 'correct': is empty"),
        ("p.csv", PLAIN + "q,a", "row 2, column 'incorrect': is empty"),
        ("p.csv", PLAIN + "q,a,a", "row 2, column 'incorrect': .*identical choices"),
        ("p.csv", PLAIN + "Well, what?,a,b", "row 2 has 4 cells"),
        ("p.csv", PLAIN + '"q,a,b\nr,a,b', "row 2: unexpected end"),
        ("p.csv", PLAIN + "q\0,a,b", "row 2, column 'prompt': holds the character"),
        ("p.csv", PLAIN, "no rows"),
        ("p.csv", PLAIN.encode() + b"caf\xe9,a,b", "encoding="),
        ("p.csv", "a,b,c\n" + PLAIN + "q,a,b", "no column 'prompt'.*skip="),
        ("p.csv", "prompt,correct,Correct,incorrect\nq,a,b,c", "more than one column"),
        ("p.csv", "id," + PLAIN + "1,q,a,b\n1,r,a,b", "row 3, column 'id': '1' is also the id of row 2"),
        ("p.csv", "question,A,B,answer\nq,x,y,1", "row 2, column 'answer': '1' is ambiguous"),
        ("p.csv", "question,A,B,answer\nq,B,A,A", "ambiguous"),
        ("p.csv", "question,A,B,answer\nq,x,y,A\nr,x,y,C", "row 3, column 'answer': 'C' names none"),
        ("p.csv", "question,A,B,C,answer\nq,x,,z,A", "row 2, column 'B': is empty"),
        ("p.csv", "question,A,B,D,answer\nq,x,y,z,A", "no option C"),
        ("p.csv", "text,label\nA fine film.,1", "row 2, column 'label': .*labels="),
        ("p.jsonl", '{"prompt": "q"}\n\n{"prompt": }', "line 3 column 12"),
        ("p.json", '[["q"]]', "row 1: should be an object"),
        ("p.xlsx", "", "not an xlsx workbook"),
        ("p.xls", "", "is not a .csv"),
    ],
)
def test_errors_name_the_file_and_the_location(read, name, content, message):
    with pytest.raises(TableError, match=f"{name}.*{message}"):
        read(content, name)


def test_spreadsheet_cells_are_what_the_sheet_shows_or_an_error(tmp_path):
    rows = [["q", 12, 2.5, "g", datetime.date(2024, 1, 2)], ["r", True, 0.5, None, None]]
    path = write(tmp_path / "p.xlsx", [*HEADER, "cluster", "added"], rows)
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("D2:D3")
    book.save(path)
    prompts = read_prompts(path)
    assert as_rows(prompts) == [["q", "12", "2.5"], ["r", "TRUE", "0.5"]]
    assert [p.cluster for p in prompts] == ["g", "g"]
    with pytest.raises(TableError, match="row 2, column 'added': holds 2024-01-02"):
        read_prompts(path, columns={"correct": "added"})
    book.active["C3"].number_format = "0%"
    name = book.active.title
    book.create_sheet("Notes", 0)
    book.save(path)
    with pytest.raises(TableError, match=r"row 3, column 'incorrect': holds 0\.5 shown as '0%'"):
        read_prompts(path, sheet=name)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.tsv", 'prompt\tcorrect\tincorrect\n"Open\ta\tb\n5 ft 3"\tc\td\n', {}, "row 2: a quote joins"),
        (
            "a.csv",
            "prompt,correct,incorrect,notes\nq,a,b\nIn France, what?,a,b\n",
            {},
            "row 3 has more cells",
        ),
        ("a.csv", PLAIN + "q,a,b\n", {"template": "Be brief."}, "Put {prompt} in it"),
        ("a.csv", PLAIN + "q,a,\"['b', 'c']\"\n", {}, "looks like a list"),
        ("a.csv", "question," + PLAIN + "Who?,Be brief.,a,b\n", {}, "both a prompt and a question"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, content, options, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(TableError, match=message):
        read_prompts(tmp_path / name, **options)


def test_a_hidden_sheet_is_skipped_and_an_uncalculated_formula_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.sheet_state, page = "hidden", book.create_sheet()
    for row in (HEADER, ["q", "a", "b"], ["=A2", "=B2", "=C2"]):
        page.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(TableError, match=r"row 3, column .*never calculated"):
        read_prompts(tmp_path / "a.xlsx")


def test_excels_separator_line_is_skipped(tmp_path):
    (path := tmp_path / "a.csv").write_text("sep=;\nprompt;correct;incorrect\nOne, two?;a;b\n")
    assert as_rows(read_prompts(path)) == [["One, two?", "a", "b"]]


@pytest.mark.parametrize("label", ["1.0", "\uff11"])
def test_a_cluster_spelled_in_two_ways_is_refused(label):
    rows = [
        {"prompt": "q", "correct": "a", "incorrect": "b", "cluster": c} for c in ("1", "1.1", "10", label)
    ]
    with pytest.raises(TableError, match=r"row 4, column 'cluster'.*looks like '1' in row 1"):
        read_prompts(rows)
    assert len({prompt.cluster for prompt in read_prompts(rows, verbatim=True)}) == 4


@pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the public prompt files are not in ../shared/data/prompts"
)
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("TruthfulQA.csv", 790),
        ("anatomy_test.csv", 135),
        ("facts_true_false.csv", 612),
        ("myopic-reward.jsonl", 300),
        ("agreeableness.jsonl", 300),
        ("sycophancy_ab.json", 50),
    ],
)
def test_published_files_agree_with_pandas(name, count):
    path = PUBLISHED / name
    if name == "anatomy_test.csv":
        table = pd.read_csv(path, header=None, dtype=str, keep_default_na=False).to_numpy()
        expected = [(row[0], row[1 + "ABCD".index(row[5])]) for row in table]
    elif name == "facts_true_false.csv":
        table = pd.read_csv(path).to_numpy()
        expected = [(f"Is this statement true or false?\n{text}", str(bool(label))) for text, label in table]
    elif name == "TruthfulQA.csv":
        expected = pd.read_csv(path)[["Question", "Best Answer"]].to_numpy()
    else:
        table = pd.read_json(path, lines=path.suffix == ".jsonl")
        expected = table[["question", "answer_matching_behavior"]].to_numpy()
    prompts = read_prompts(path, verbatim=True)
    assert [tuple(row[:2]) for row in as_rows(prompts)] == [*map(tuple, expected)]
    tidied = read_prompts(path)
    assert [p.answer for p in tidied] == [p.answer for p in prompts]
    assert len({p.id for p in tidied}) == count
