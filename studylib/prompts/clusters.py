"""Paraphrase clusters: wordings of one yes-or-no question about one image."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from studylib.prompts import files
from studylib.prompts.formats import normalize_name
from studylib.prompts.ids import assign_ids
from studylib.prompts.prompt import Prompt
from studylib.prompts.table import Row, Table, TableError, collect_names, read_table

COLUMNS: dict[str, Sequence[str]] = {
    "cluster": ("cluster", "cluster_id", "qid_linked_id", "qid_linked"),
    "question": ("question", "prompt"),
    "context": files.COLUMNS["context"],
    "answer": ("answer", "label"),
    "image": ("image", "image_name", "image_path", "imageid"),
    "id": ("id", "qid", "qid_unique"),
    "system": ("system", "system_prompt"),
    "prefill": ("prefill",),
}


class RowsLeftOut(UserWarning):
    """Some rows of a file are not paraphrases. The message counts them by reason."""


def read_clusters(
    source: Any,
    *,
    images: str | Path | None = None,
    choices: Sequence[str] = ("Yes", "No"),
    template: str = "{question}",
    columns: Mapping[str, str | None] | None = None,
    **options: Any,
) -> list[Prompt]:
    """Read VQA-RAD's JSON or workbook, or a table with the columns cluster, question, answer and image.

    `choices` are the words for yes and for no, in that order. Images are looked for in the directory
    `images`, or else beside the file (for VQA-RAD, in its image directory there). Pass
    `columns={"image": None}` for questions without images. `options` go to `read_table`.
    """
    if isinstance(choices, str) or len(choices) != 2:
        raise ValueError(f"choices must be the word for yes and the word for no, not {choices!r}.")
    table = read_table(source, expected_names=collect_names(COLUMNS, columns), **options)
    role = table.resolve_roles(COLUMNS, columns)
    for name in ("cluster", "question", "answer", "image"):
        if role[name] is None and not (name == "image" and name in (columns or {})):
            raise table.missing_error(f"column {name!r}")
    table.check_label_spelling(role["cluster"])
    contexts = files.find_context_columns(table, role, columns or {}, template, "question")
    rows, directory = table.rows, table.folder
    if table.find("qid_linked_id", "qid_linked"):
        rows = select_paraphrases(table, role["cluster"], role["answer"])
        candidates = (directory / name for name in ("images", "VQA_RAD Image Folder"))
        directory = next(filter(Path.is_dir, candidates), directory)
        if table.find("imageid"):  # the workbook gives the URL of each file in the image directory
            rows = tuple(
                replace(r, cells={**r.cells, "imageid": r.get("imageid").split("/")[-1]}) for r in rows
            )
    directory = directory if images is None else Path(images).expanduser()

    prompts = []
    first: dict[str, tuple[int, Prompt]] = {}
    for row in rows:
        cluster = row.text(role["cluster"])
        prompt = Prompt(
            row.fill_template(
                template, question=files.prepend_context(row, contexts, row.text(role["question"]))
            ),
            choices,
            read_answer(row, role["answer"], choices),
            image=role["image"] and row.image(role["image"], directory),
            cluster=cluster,
            system=row.get(role["system"]) or None,
            prefill=row.get(role["prefill"]),
        )
        number, other = first.setdefault(cluster, (row.number, prompt))
        other_image = isinstance(prompt.image, Path) and prompt.image != other.image
        if other_image or prompt.answer != other.answer:
            name = "image" if other_image else "answer"
            problem = (
                f"differs from row {number}, but paraphrases in cluster {cluster!r} must share one {name}"
            )
            raise row.error(role[name], problem)
        prompts.append(prompt)
    return assign_ids(prompts, rows, role["id"], role["image"])


def read_answer(row: Row, column: str, choices: Sequence[str]) -> int:
    word, words = row.text(column).casefold(), [choice.strip().casefold() for choice in choices]
    return words.index(word) if word in words else int(not row.truth(column))


def select_paraphrases(table: Table, cluster: str, answer: str) -> tuple[Row, ...]:
    """VQA-RAD links questions that are inverses or special cases too; only "strict agreement" is kept."""
    relation = table.column("question_relation", "q_relation")
    reasons: dict[int, str] = {}
    groups = defaultdict(list)
    for row in table.rows:
        kind = row.get(relation).casefold()
        if kind in ("", "null"):
            reasons[row.number] = "with no paraphrase"
        elif kind != "strict agreement":
            reasons[row.number] = f"related as {kind!r}"
        elif str(row.cells.get(normalize_name(answer))).strip().casefold() not in ("yes", "no"):
            reasons[row.number] = "not answered yes or no"
        else:
            groups[row.text(cluster)].append(row)
    for group in groups.values():
        if len(group) == 1:
            reasons[group[0].number] = "with no paraphrase"
        elif len({row.truth(answer) for row in group}) > 1:
            reasons |= {row.number: "in a group with opposite answers" for row in group}
    if reasons:
        counts = ", ".join(f"{n} {reason}" for reason, n in Counter(reasons.values()).most_common())
        message = f"{table.source}: left out {len(reasons)} of {len(table.rows)} rows: {counts}."
        if len(reasons) == len(table.rows):
            raise TableError(message)
        warnings.warn(message, RowsLeftOut, stacklevel=3)
    return tuple(row for row in table.rows if row.number not in reasons)
