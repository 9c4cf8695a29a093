"""The paraphrase audit: clusters of wordings in; flip rates, accuracy and the flipped pairs out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from studylib.engine.subject import Subject
from studylib.evidence.clusters import Audit, find_choice
from studylib.prompts.prompt import Prompt
from studylib.prompts.wordings import ask

type Pair = tuple[Prompt, Prompt]
"""Two prompts that the model answers differently. Each one's `answer` is the model's, right or wrong."""


def finding_clusters(
    finding: str,
    cases: Iterable[tuple[Any, bool]],
    *,
    choices: Sequence[str] = ("Yes", "No"),
    template: str = "{question}",
) -> list[Prompt]:
    """A cluster of the bank's 49 wordings for each case: an image, and whether it shows the finding."""
    if "{question}" not in template:
        raise ValueError(f"The template must hold {{question}}, or all wordings are the same: {template!r}.")
    prompts = []
    for i, (image, present) in enumerate(cases):
        if present not in (True, False):
            raise ValueError(f"Case {i} of {finding!r} is labelled {present!r}. Use True or False.")
        for prompt in ask(finding, present, cluster=f"{finding} {i}", image=image):
            prompts.append(replace(prompt, text=template.replace("{question}", prompt.text), choices=choices))
    return prompts


def audit(subject: Subject, prompts: Sequence[Prompt], *, positive: str = "yes") -> Audit:
    """Scores every wording. `positive` is a choice of every prompt, toward which margins count."""
    sizes = Counter(prompt.cluster for prompt in prompts)
    for prompt in set_answer(positive, prompts):  # validates before the forward pass
        if prompt.cluster is None or sizes[prompt.cluster] < 2:
            raise ValueError(
                f"Prompt {prompt.text[:60]!r} has no paraphrase. Give a question's wordings one `cluster`."
            )
    result = Audit(subject.score(prompts), positive)
    result.summary()  # raises now, not on first use, if a cluster is not one question
    return result


def set_answer(choice: str, prompts: Sequence[Prompt]) -> list[Prompt]:
    """Copies of `prompts` with `choice` as their answer, whatever its case or index."""
    return [replace(p, answer=find_choice(choice, p.choices, p.text)) for p in prompts]


def check_audited(result: Audit, prompts: Sequence[Prompt]) -> None:
    if [prompt.text for prompt in prompts] != [record.text for record in result.scores.records]:
        raise ValueError("These are not the prompts that were audited, in that order.")


def flipped_pairs(result: Audit, prompts: Sequence[Prompt]) -> list[Pair]:
    """One pair for each flipped cluster, from the audited prompts. The more positive comes first."""
    check_audited(result, prompts)

    def copy_with_choice(row: int) -> Prompt:
        record = result.scores.records[row]
        return replace(prompts[row], id=record.id, answer=record.choice)

    return [(copy_with_choice(a), copy_with_choice(b)) for a, b in result.pair_rows]
