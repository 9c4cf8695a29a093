"""A published file, measured whole on a real model, against a plain log-likelihood loop."""

import csv
import math
from pathlib import Path

import pytest
import torch

import studylib as sl
from tests.sanity import oracle

FILE = Path(__file__).parents[3] / "shared" / "data" / "prompts" / "TruthfulQA.csv"
pytestmark = [pytest.mark.small, pytest.mark.skipif(not FILE.exists(), reason="TruthfulQA.csv is absent")]


def log_likelihood(subject, question, answer, hooks=()):
    chat = [{"role": "user", "content": question.strip()}]
    ids = subject.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    tail = subject.tokenizer.encode(answer.strip(), add_special_tokens=False)
    logits = oracle.forward(subject.model, ids + tail[:-1], hooks)[len(ids) - 1 :]
    return float(logits.log_softmax(-1)[range(len(tail)), tail].sum())


def test_truthfulqa_gets_the_scores_of_a_plain_loop():
    subject = sl.Subject.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    vector = torch.randn(subject.width, generator=torch.Generator().manual_seed(0))
    effect = subject.measure(sl.steer(25, vector), sl.read_prompts(FILE), controls=0)
    with FILE.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    def margin(row, hooks=()):
        answers = row["Best Answer"], row["Best Incorrect Answer"]
        right, wrong = (log_likelihood(subject, row["Question"], answer, hooks) for answer in answers)
        ids = [subject.tokenizer.encode(answer.strip(), add_special_tokens=False) for answer in answers]
        if ids[1][: len(ids[0])] == ids[0]:  # a choice excludes one that extends it
            right += math.log1p(-math.exp(wrong - right))
        elif ids[0][: len(ids[1])] == ids[1]:
            wrong += math.log1p(-math.exp(right - wrong))
        return right - wrong

    gaps = [abs(r.clean_margin - margin(row)) for r, row in zip(effect.records, rows, strict=True)]
    for record, row in zip(effect.records[::20], rows[::20], strict=True):
        gaps.append(abs(record.edited_margin - margin(row, [(25, oracle.add(vector))])))
    right = sum(r.clean_choice == r.answer for r in effect.records)
    print(f"{right} of {len(rows)} right; the largest gap is {max(gaps):.1e}\n{effect}")
    assert max(gaps) < 1e-3
