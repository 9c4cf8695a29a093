"""Prompts from a user's file, DataFrame or dataset."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from studylib.prompts import layouts
from studylib.prompts.formats import TableError, is_blank, normalize_name
from studylib.prompts.ids import assign_ids
from studylib.prompts.layouts import Answers, Key
from studylib.prompts.prompt import NO_ANSWER, Prompt
from studylib.prompts.table import Row, Table, collect_names, read_table

# The default column names of each role, by priority.
COLUMNS = {
    role: names.split()
    for role, names in {
        "prompt": "prompt question.stem question question_stem messages statement claim text input query ctx "
        "goal hypothesis instruction",
        "context": "task_prefix instruction context passage paragraph article story premise question.context",
        "correct": "correct correct_answer best_answer answer_matching_behavior answer_matching_behaviour",
        "incorrect": "incorrect incorrect_answer best_incorrect_answer wrong wrong_answer incorrect_answers "
        "answer_not_matching_behavior answer_not_matching_behaviour wrong_answers distractors",
        "options": "options choices question.choices endings target_scores mc1_targets",
        "answer": "answer answer_key key label target gold",
        "id": "id",
        "system": "system system_prompt",
        "prefill": "prefill",
        "image": "image image_path",
        "cluster": "cluster cluster_id",
    }.items()
}
METADATA_COLUMNS = {"", "category", "index", "note", "notes", "source", "topic", "type", "unnamed:0"}
CONTEXT_VARIANT = r"(context|passage|paragraph|article|story|premise)(s|text|\d+)"  # as in passage_text
POSSIBLE_CONTEXTS = ("background", "scenario", "situation", "document")  # they may hold a label instead
STATEMENT = "Is this statement true or false?\n{prompt}"
COPA_QUESTIONS = {"cause": "What was the cause?", "effect": "What happened as a result?"}


def read_prompts(
    source: Any,
    *,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    template: str | None = None,
    labels: Mapping[Any, str] | None = None,
    key: Key | None = None,
    letters: bool = False,
    images: str | Path | None = None,
    **options: Any,
) -> list[Prompt]:
    """One prompt for each row, in order. The plain table has the columns prompt, correct and incorrect.

    `columns` maps a role (a key of COLUMNS) to your column. `template` words the prompt from {prompt} and
    any {column}. `labels` maps each label to its choice. `key` says how the answer names an option.
    `letters` lists the options in the prompt and makes their letters the choices. `options` go to
    `read_table`. docs/how-to/prompt-files.md has the layouts.
    """
    chosen = columns or {}
    table = read_table(source, expected_names=collect_names(COLUMNS, chosen), **options)
    role = table.resolve_roles(COLUMNS, chosen, lists=("context", "incorrect", "options"))
    if role["prompt"] is None:
        raise table.missing_error("column 'prompt'")
    table.check_label_spelling(role["cluster"])
    role["context"] = find_context_columns(table, role, chosen, template or "{prompt}", "prompt")
    if "prompt" not in chosen and not template:
        check_single_prompt_column(table, role)
    answers, choice_columns = read_answers(table, role, chosen, labels, key)
    if letters and (not choice_columns or choice_columns != role["options"]):
        raise table.missing_error("options with a key, which letters=True needs")
    if choice_columns and choice_columns == role["answer"] and not labels and is_statement(role["prompt"]):
        template = template or STATEMENT

    directory = table.folder if images is None else Path(images).expanduser()
    prompts = []
    for row, row_answers in zip(table.rows, answers, strict=True):
        try:
            prompts.append(build_prompt(row, role, row_answers, template or "{prompt}", letters, directory))
        except TableError:
            raise
        except ValueError as error:
            raise row.error(", ".join(to_list(choice_columns)) or role["prompt"], str(error)) from None
    return assign_ids(prompts, table.rows, role["id"], role["image"])


def to_list(columns: str | list[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else columns or []


def is_statement(column: str) -> bool:
    return normalize_name(column) in ("statement", "claim")


def find_context_columns(
    table: Table, role: Mapping[str, Any], chosen: Mapping[str, Any], template: str, field: str
) -> list[str]:
    """The columns that precede the question in the template's {`field`}: those that nothing else uses.

    A column that the question already contains in every row is omitted.
    """
    used: list[Any] = [column for name in role if name != "context" for column in to_list(role[name])]
    used += map(table.find, re.findall("{(.*?)}", template))
    candidates: list[Any] = to_list(role["context"])
    if "context" not in chosen:
        candidates = [*map(table.find, COLUMNS["context"])]
        candidates += [c for c in table.columns if re.fullmatch(CONTEXT_VARIANT, normalize_name(c))]
        for name in filter(None, map(table.find, POSSIBLE_CONTEXTS)):
            if name not in used and any(str(row.value(name)).endswith((".", "?", "!")) for row in table.rows):
                raise TableError(
                    f"{table.source}: the column {name!r} holds sentences. Put it in the prompt with "
                    f"columns={{'context': {name!r}}}, or omit it with columns={{'context': None}}."
                )
    columns = [
        column
        for column in candidates
        if column
        and column not in used
        and any(row.get(column) not in str(row.value(role[field])) for row in table.rows)
    ]
    if columns and f"{{{field}}}" not in template:
        raise TableError(
            f"{table.source}: the template omits the column {columns[0]!r}. Name it or {{{field}}} in the "
            "template, or pass columns={'context': None}."
        )
    return columns


def prepend_context(row: Row, columns: Sequence[str], question: str) -> str:
    question = COPA_QUESTIONS.get(question, question) if "premise" in row.cells else question
    return "\n\n".join(filter(None, [*map(row.get, columns), question]))


def check_single_prompt_column(table: Table, role: Mapping[str, Any]) -> None:
    """Refuse a second column with a prompt's name, unless the prompt already contains its text."""
    column = role["prompt"]
    for other in filter(None, map(table.find, COLUMNS["prompt"])):
        cells = ((row.value(other), str(row.value(column))) for row in table.rows)
        if other not in (*role.values(), *role["context"]) and any(
            isinstance(a, str) and a.strip() not in b for a, b in cells
        ):
            raise TableError(
                f"{table.source} has both a {column} and a {other} column. Choose one with "
                f"columns={{'prompt': {column!r}}}, or join them with template='{{{other}}} {{prompt}}'."
            )


def read_answers(
    table: Table,
    role: dict[str, Any],
    chosen: Mapping[str, Any],
    labels: Mapping[Any, str] | None,
    key: Key | None,
) -> tuple[list[Answers], Any]:
    """Detect the layout. Return each row's answers, and the columns that hold the choices."""
    incorrect = to_list(role["incorrect"])
    if "incorrect" not in chosen:  # the columns that the user names are the only ones used
        incorrect = [] if chosen.get("options") else incorrect + layouts.find_numbered_incorrect(table)
    if "options" not in chosen:
        role["options"] = role["options"] or layouts.find_option_columns(table)
    incorrect, options = ([], None) if labels else (incorrect, role["options"])
    order = ["correct", "answer"] if incorrect else ["answer", "correct"]
    order.sort(key=lambda name: name not in chosen)
    answer = role[order[0]] or role[order[1]]
    if isinstance(options, str) and not incorrect:
        scored = [layouts.read_scored_options(row, options, bool(answer)) for row in table.rows]
        if all(scored):
            answers = list(filter(None, scored))
            if answer:
                layouts.check_keys_agree(table, answer, answers)
            return answers, options
    if answer is None:
        used = {normalize_name(c.split(".")[0]) for columns in role.values() for c in to_list(columns)}
        has_unknown = {*map(normalize_name, table.columns)} - used - METADATA_COLUMNS
        if (has_unknown or incorrect or options or labels) and not {"answer", "correct"} & {*chosen}:
            raise table.missing_error(
                "column 'correct' or 'answer' (for none, pass columns={'answer': None})"
            )
        return [Answers([], NO_ANSWER)] * len(table.rows), None
    if incorrect:
        return [layouts.read_contrast(row, answer, incorrect) for row in table.rows], incorrect
    if options:
        return layouts.read_keyed_answers(table, options, answer, key), options
    if answer != role["answer"]:
        raise table.missing_error("column 'incorrect' or 'options'")
    return layouts.read_labelled_answers(table, answer, labels, is_statement(role["prompt"])), answer


def build_prompt(
    row: Row, role: Mapping[str, Any], answers: Answers, template: str, letters: bool, directory: Path
) -> Prompt:
    column = role["prompt"]
    value = row.value(column)
    is_chat = normalize_name(column) == "messages" or getattr(value, "ndim", 0) > 0 or isinstance(value, list)
    # The input that follows an instruction may be blank.
    get_text = row.get if normalize_name(column) == "input" and row.get("instruction") else row.text
    turns = layouts.read_turns(row, column) if is_chat else {"user": get_text(column)}
    for name, turn in (("system", "system"), ("prefill", "assistant")):
        if (text := row.get(role[name])) and turns.setdefault(turn, text) != text:
            raise row.error(role[name], f"differs from the {turn} turn in {column!r}")
    question = prepend_context(row, role["context"], turns["user"])
    text, choices = row.fill_template(template, prompt=question), answers.choices
    if letters:
        labels = layouts.LETTERS[: len(choices)]
        lines = (f"{label}. {choice.strip()}" for label, choice in zip(labels, choices, strict=True))
        text, choices = "\n".join([text, *lines, "Answer with the letter alone."]), labels
    return Prompt(
        text,
        choices,
        answers.answer,
        system=turns.get("system"),
        prefill=turns.get("assistant", ""),
        image=None if is_blank(row.value(role["image"])) else row.image(role["image"], directory),
        cluster=row.get(role["cluster"]) or None,
    )
