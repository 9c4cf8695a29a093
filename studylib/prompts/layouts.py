"""The layouts in which a table gives each prompt's choices and its answer."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from studylib.prompts.formats import is_blank, normalize_name
from studylib.prompts.table import BOOLEANS, Row, Table

Key = Literal["letter", "text", "from 0", "from 1"]

LETTERS = [first + second for first in ("", *ascii_uppercase) for second in ascii_uppercase]
NUMBERED_INCORRECT = r"(incorrect|incorrectanswer|wrong|wronganswer|distractor)\d+"
LIST_COLUMNS = ("incorrectanswers", "wronganswers", "distractors")  # cells hold lists such as "Milk; Tea"
OPTION = r"(?:option|choice|answer|ending|op|sol|ans)(\d+|[a-z])|([a-z])"


class Answers(NamedTuple):
    choices: list[str]
    answer: int


def parse_cell(row: Row, column: str) -> Any:
    """Return a list or dict, which a flat file holds as JSON or, from pandas, as a Python literal."""
    value = row.value(column)
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:  # numpy prints ['a' 'b'], which Python would read as one string
        with suppress(ValueError):
            return json.loads(value, parse_float=str)
        return ast.literal_eval("" if re.search(r"""[^,\s]['"]\s+['"]""", value) else value)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise row.error(column, f'should be a JSON list, such as ["a", "b"], not {value!r:.60}') from None


def get_choices(row: Row, columns: Sequence[str]) -> list[str]:
    """The choices in these columns, each of which may hold a list. Blanks at the end are unused columns."""
    cells = []
    for column in columns:
        value = row.value(column)
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, str) and normalize_name(column) in LIST_COLUMNS and not is_blank(value):
            items = (item.strip() for item in value.split(";"))
            value = parse_cell(row, column) if value[0] == "[" else list(dict.fromkeys(filter(None, items)))
        cells += [(item, column) for item in (value if isinstance(value, list | tuple) else [value])]
    while len(cells) > 1 and is_blank(cells[-1][0]):
        cells.pop()
    return [row.to_text(value, column, trim=False) for value, column in cells]


def find_numbered_incorrect(table: Table) -> list[str]:
    columns = (c for c in table.columns if re.fullmatch(NUMBERED_INCORRECT, normalize_name(c)))
    return sorted(columns, key=normalize_name)


def read_contrast(row: Row, correct_column: str, incorrect_columns: Sequence[str]) -> Answers:
    correct, incorrect = get_choices(row, [correct_column]), get_choices(row, incorrect_columns)
    if len(correct) != 1:
        raise row.error(correct_column, f"should hold one answer, not {len(correct)}")
    is_list = re.fullmatch(r"""\[["'].*["']\]""", "".join(incorrect[:1]))
    if is_list and correct[0][0] != "[" and not row.verbatim:
        remedy = "Use a column for each answer, or pass verbatim=True"
        raise row.error(incorrect_columns[0], f"looks like a list. {remedy}")
    return Answers(correct + incorrect, 0)


def find_option_columns(table: Table) -> list[str]:
    """Columns such as A, B, C or option_1, option_2, in order."""
    labels = {m[1] or m[2]: c for c in table.columns if (m := re.fullmatch(OPTION, normalize_name(c)))}
    numbers = [str(number) for number in range(100)]
    for run in (ascii_uppercase.lower(), numbers, numbers[1:]):
        found = [labels[label] for label in takewhile(labels.__contains__, run)]
        if len(found) > 1:
            if any(label in labels for label in run[len(found) :][:2]):
                raise table.missing_error(f"option {run[len(found)].upper()}, though it has a later one")
            return found
    return []


def read_scored_options(row: Row, column: str, has_key: bool) -> Answers | None:
    """Read options that carry their own key, {text: 0 or 1} or {"choices": ..., "labels": ...}; else None."""
    value = parse_cell(row, column)
    if not isinstance(value, Mapping) or (
        has_key and all(re.fullmatch(r"[A-Ja-j\d]", str(k)) for k in value)
    ):
        return None
    texts, scores = value.get("choices", value), value.get("labels", value.values())
    flags = [BOOLEANS.get(str(score).casefold()) for score in scores]
    are_texts = has_key and any(isinstance(score, str) and score.isalpha() for score in scores)
    if are_texts or None in flags or len(flags) != len(texts):
        return None
    if sum(map(bool, flags)) != 1:
        raise row.error(column, f"should mark one option as correct, not {flags.count(True)}")
    return Answers([row.to_text(text, column, trim=False) for text in texts], flags.index(True))


def read_options(row: Row, columns: str | list[str]) -> dict[str, str]:
    """Options by label, from columns or one cell: a list, {"A": ...}, or the fields label and text."""
    if isinstance(columns, list):
        return dict(zip(LETTERS, get_choices(row, columns), strict=False))
    value = parse_cell(row, columns)
    labels: Any = LETTERS
    if isinstance(value, Mapping):
        labels, value = (
            (value["label"], value["text"]) if {"label", "text"} <= {*value} else (value, value.values())
        )
    elif not isinstance(value, list | tuple):
        raise row.error(columns, f"should be a list of options, not {value!r:.60}")
    elif all(isinstance(item, Mapping) and {"label", "text"} <= {*item} for item in value):
        labels, value = [item["label"] for item in value], [item["text"] for item in value]
    options = {
        str(k).upper(): row.to_text(v, columns, trim=False) for k, v in zip(labels, value, strict=False)
    }
    if len(options) != len(value):
        raise row.error(columns, "should have one label for each option")
    return options


def match_key(key: str, options: Mapping[str, str]) -> dict[str, int]:
    """The option that a key names under each convention in which it names one."""
    key = key.strip()
    number = key.removesuffix(".0")
    conventions = {
        "letter": (key.strip("().").upper(), [*options]),
        "text": (key, [text.strip() for text in options.values()]),
        "from 0": (number, [str(i) for i in range(len(options))]),
        "from 1": (number, [str(i + 1) for i in range(len(options))]),
    }
    return {name: keys.index(value) for name, (value, keys) in conventions.items() if value in keys}


def check_keys_agree(table: Table, column: str, scored: Sequence[Answers]) -> None:
    """Where options carry their own key, a key in `column` must not name another option."""
    for row, (choices, answer) in zip(table.rows, scored, strict=True):
        indices = match_key(str(row.value(column)), dict(zip(LETTERS, choices, strict=False))).values()
        if indices and answer not in indices:
            raise row.error(column, f"disagrees with the options, which mark {choices[answer]!r} as correct")


def read_keyed_answers(table: Table, columns: str | list[str], column: str, key: Key | None) -> list[Answers]:
    """One convention must fit every row. Where two fit and disagree, the user has to choose."""
    options = [read_options(row, columns) for row in table.rows]
    matches = [match_key(row.text(column), each) for row, each in zip(table.rows, options, strict=True)]
    conventions = [key] if key else ["letter", "text", "from 0", "from 1"]
    for row, indices, each in zip(table.rows, matches, options, strict=True):
        if not indices.keys() & conventions:
            tried = " or ".join(f"key={name!r}" for name in conventions)
            raise row.error(
                column, f"{row.text(column)!r} names none of the {len(each)} options under {tried}"
            )
        conventions = [name for name in conventions if name in indices]
    indexed = isinstance(columns, str) and all(isinstance(row.value(column), int) for row in table.rows)
    if indexed and "from 0" in conventions and "text" not in conventions:
        conventions = ["from 0"]  # a JSON integer beside a list is an index, as in Prompt
    for row, indices in zip(table.rows, matches, strict=True):
        if len({indices[name] for name in conventions}) > 1:
            remedies = ", or ".join(f"key={name!r} for option {indices[name] + 1}" for name in conventions)
            raise row.error(column, f"{row.text(column)!r} is ambiguous. Pass {remedies}")
    return [
        Answers([*each.values()], indices[conventions[0]])
        for each, indices in zip(options, matches, strict=True)
    ]


def read_labelled_answers(
    table: Table, column: str, labels: Mapping[Any, str] | None, statements: bool
) -> list[Answers]:
    """The same choices for every row. 1 and 0 mean true and false only for statements."""
    if labels is None:
        words = {row.text(column).strip().casefold() for row in table.rows}
        yes, no = ("True", "False") if statements or words <= {"true", "false"} else ("Yes", "No")
        labels = {
            word: yes if truth else no for word, truth in BOOLEANS.items() if statements or word.isalpha()
        }
    choices = list(dict.fromkeys(labels.values()))
    index = {str(label): choices.index(choice) for label, choice in labels.items()}
    answers = []
    for row in table.rows:
        label = row.text(column).strip()
        keys = [label] if label in index else [k for k in index if k.casefold() == label.casefold()]
        matches = {index[key] for key in keys}
        if len(matches) != 1:
            raise row.error(
                column,
                f"{row.text(column)!r} is not one of the labels {[*index]}, and there is no column of "
                "incorrect answers or of options. Name one with columns=, or pass labels={label: choice}",
            )
        answers.append(Answers(choices, matches.pop()))
    return answers


def read_turns(row: Row, column: str) -> dict[str, str]:
    """Chat messages by role: an optional system turn, the user's turn, and an optional start of the reply."""
    messages = parse_cell(row, column)
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise row.error(column, "should be a list of messages, each with a role and a content")
    roles = [str(message.get("role")) for message in messages]
    if not re.fullmatch("(system,)?user(,assistant)?", ",".join(roles)):
        allowed = "one user turn, with at most a system turn before it and the start of a reply after it"
        raise row.error(column, f"has the turns {roles}, but a prompt is {allowed}")
    return {
        role: row.to_text(message.get("content"), column)
        for role, message in zip(roles, messages, strict=True)
        if role == "user" or not is_blank(message.get("content"))
    }
