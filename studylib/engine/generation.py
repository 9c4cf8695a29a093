"""Free generation under an edit, scored by the user's function and gated like a choice."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
from torch import Tensor

from studylib.engine.decoding import EDITED, FIRST_CONTROL, SHAM, Decoder, check_decoding
from studylib.engine.edit import Edit
from studylib.engine.plan import Plan
from studylib.engine.records import Question, compute_rounding_step, describe_questions
from studylib.engine.scheduler import Progress, Prompts, run_batches
from studylib.evidence.gate import Gate, status
from studylib.evidence.records import MetricValues, Reply
from studylib.models.tokenization import TokenizedPrompt
from studylib.prompts.prompt import Prompt

Scope = Literal["prompt", "new", "both"]
Scorer = Callable[[Prompt, str], bool | float]
CACHE_FACTOR = 4  # tokens in the key-value cache, for each token of the budget of a pass


@dataclass(frozen=True)
class UnscoredReplies:
    """Of one prompt. `texts` and `sizes` are of the clean run, the edit and then each control."""

    texts: list[str]
    sizes: list[float]
    intended: bool
    logit_delta: float
    reach: float
    noise: float
    rounding: float


def generate_replies(
    plan: Plan, edit: Edit, score: Scorer, scope: Scope, max_new_tokens: int, control_count: int, gate: Gate
) -> tuple[Reply, ...]:
    _validate(plan, edit, score, scope, max_new_tokens)
    engine, model = plan.engine, plan.model
    if not engine.run_self_checks(plan.prompts):
        model.get_cached("decoding", lambda: check_decoding(model.create_runner()))

    def find_end(prompts: Prompts, start: int, budget: int) -> int:
        token_count = (2 + control_count) * (len(prompts[start].ids) + max_new_tokens)
        return start + max(1, CACHE_FACTOR * budget // token_count)

    work = partial(
        _decode, plan, edit, scope, max_new_tokens, plan.draw_control_directions(edit, control_count)
    )
    ordered = sorted(plan.prompts, key=lambda tokens: (-len(tokens.ids), tokens.key))
    settings = scope, max_new_tokens, control_count, plan.seed, engine.tokenizer.tokenizer.eos_token_id
    get_key = partial(
        engine.compute_journal_key, ordered, ("generate", edit, [s.donors for s in plan.specs], settings)
    )
    results = {}
    for tokens, replies in run_batches(work, ordered, find_end, engine.get_budget(), edit.name[:40], get_key):
        by_text = {text: _call_scorer(score, tokens, text) for text in dict.fromkeys(replies.texts)}
        results[tokens.index] = replies, [by_text[text] for text in replies.texts]
    is_boolean = all(isinstance(x, int) and x in (0, 1) for _, scores in results.values() for x in scores)
    questions = describe_questions(plan.prompts)
    return tuple(
        _build_reply(question, *results[i], gate, is_boolean) for i, question in enumerate(questions)
    )


def _build_reply(
    question: Question, replies: UnscoredReplies, scores: list[float], gate: Gate, is_boolean: bool
) -> Reply:
    choices = [int(not x) if is_boolean else -1 for x in scores]
    floor = gate.floor(replies.noise, replies.rounding)
    question = question | {
        "choices": ("right", "wrong") if is_boolean else (),
        "answer": 0 if is_boolean else -1,
    }
    return Reply(
        **question,
        status=status(
            intended=replies.intended,
            arrived=replies.sizes[1] > 0,
            reach=replies.reach,
            floor=floor,
            margin=np.inf if replies.texts[0] == replies.texts[1] else 0,  # strong if the reply changed
        ),
        clean_choice=choices[0],
        edited_choice=choices[1],
        clean_margin=None,
        edited_margin=None,
        logit_delta=replies.logit_delta,
        reach=replies.reach,
        noise=replies.noise,
        floor=floor,
        size=replies.sizes[1],
        mass=1.0,
        control_choices=tuple(
            c if size else None for c, size in zip(choices[2:], replies.sizes[2:], strict=True)
        ),
        metrics={"score": MetricValues(float(scores[0]), float(scores[1]), tuple(map(float, scores[2:])))},
        clean_text=replies.texts[0],
        edited_text=replies.texts[1],
    )


def _decode(
    plan: Plan,
    edit: Edit,
    scope: Scope,
    max_new_tokens: int,
    directions: Sequence[Tensor],
    prompts: Prompts,
    budget: int,
    progress: Progress,
) -> list[UnscoredReplies]:
    decoder = Decoder(plan, edit, prompts, scope, directions)
    texts = decoder.decode(max_new_tokens)
    row = {
        cell: i for i, cell in enumerate(zip(decoder.variant.tolist(), decoder.owner.tolist(), strict=True))
    }
    (intended, sizes), reach, logit_delta = (
        x.tolist() for x in (decoder.squares.sqrt(), decoder.reach, decoder.logit_delta)
    )
    rounding = compute_rounding_step(decoder.top_logit.cpu().numpy(), decoder.runner.eps).tolist()
    results = []
    for i in range(len(prompts)):
        edited = row[EDITED, i]
        rows = [i, edited, *(row[FIRST_CONTROL + control, i] for control in range(len(directions[0])))]
        noise = reach[row.get((SHAM, i), row[SHAM, 0])]
        measured = intended[edited] > 0, logit_delta[edited], reach[edited], noise, rounding[edited]
        results.append(UnscoredReplies([texts[r] for r in rows], [sizes[r] for r in rows], *measured))
    return results


def _call_scorer(score: Scorer, tokens: TokenizedPrompt, text: str) -> Any:
    value: Any = score(tokens.prompt, text)
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, Real) or not math.isfinite(value):
        raise TypeError(
            f"score must return True, False or a finite number, but gave {value!r} on prompt {tokens.id!r}."
        )
    return value


def _validate(plan: Plan, edit: Edit, score: Scorer, scope: str, max_new_tokens: int) -> None:
    if not callable(score):
        raise TypeError(f"score must be a function of a prompt and its reply, not {score!r}.")
    if scope not in get_args(Scope):
        raise ValueError(f'scope must be "prompt", "new" or "both", not {scope!r}.')
    if not edit.sites:
        raise TypeError("Generation cannot confine external hooks to a scope. Use one of studylib's edits.")
    if edit.receivers or any(tap.side not in ("input", "output") for tap in plan.taps):
        raise TypeError(f"{edit}: generation takes no path patch, and no edit of a query, key or value.")
    if scope != "prompt" and not all(site.covers_new_tokens for site in edit.sites):
        raise ValueError(
            'A donor has no states for new tokens, nor has a reference prompt. Use scope="prompt".'
        )
    if not isinstance(max_new_tokens, int | np.integer) or max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens!r}.")
    longest = max(plan.prompts, key=lambda tokens: len(tokens.ids))
    limit = plan.engine.tokenizer.context_length
    if limit and len(longest.ids) + max_new_tokens > limit:
        raise ValueError(
            f"Prompt {longest.id!r} with {max_new_tokens} new tokens is longer than the model's context of {limit}."
        )
