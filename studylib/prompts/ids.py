"""Ids that follow a prompt's content, so that editing, adding or moving one leaves the others' alone."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from studylib.prompts.prompt import Prompt
from studylib.prompts.table import Row


def hash_prompt(prompt: Prompt, image_name: object) -> str:
    """Hash the model's input. An image counts by its name in the table, so the directory can move."""
    if prompt.image is not None and not isinstance(prompt.image, Path):
        import numpy as np

        image_name = hashlib.sha256(np.asarray(prompt.image).tobytes()).hexdigest()
    image = None if prompt.image is None else str(image_name).strip()
    content = [prompt.text, sorted(prompt.choices), prompt.system, prompt.prefill, image]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]


def assign_ids(
    prompts: Sequence[Prompt], rows: Sequence[Row], id_column: str | None, image_column: str | None
) -> list[Prompt]:
    """Give each prompt the table's id, or else its digest, numbered from the second exact repeat on."""
    digests = [
        hash_prompt(prompt, row.value(image_column)) for prompt, row in zip(prompts, rows, strict=True)
    ]
    seen: Counter[str] = Counter()
    first_row: dict[str, int] = {}
    result = []
    for prompt, row, digest in zip(prompts, rows, digests, strict=True):
        seen[digest] += 1
        id = row.text(id_column) if id_column else digest if seen[digest] == 1 else f"{digest}-{seen[digest]}"
        if first_row.setdefault(id, row.number) != row.number:
            remedy = "Make the ids unique, or pass columns={'id': None}"
            raise row.error(id_column, f"{id!r} is also the id of row {first_row[id]}. {remedy}")
        result.append(replace(prompt, id=id))
    return result
