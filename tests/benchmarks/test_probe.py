"""The probe at the paper's size, with 257 image tokens: shared, against one row a wording. No network."""

from functools import partial

import pytest
import torch

import studylib as sl
from fixtures.paraphrase.tiers import GPU
from studylib.probe.training import compute_answer_logits
from studylib.prompts.wordings import ask
from tests.sanity import probe_oracle as oracle

EVALUATION, TRAINING = "probe evaluation", "probe training"
SHARED, ROWS = "studylib", "one row a wording"
IMAGES = 2
ROWS_AT_ONCE = 8  # keeps the baseline's memory, and so its time, steady


@pytest.fixture(scope="module")
def probe():
    return oracle.random_probe(GPU.shape, grid=GPU.encoder.grid, width=1152, images=IMAGES)


def batches(prompts, size):
    return (prompts[start : start + size] for start in range(0, len(prompts), size))


def clusters(features):
    """One question an image, which leaves the least to share."""
    return [ask("effusion", i % 2, cluster=str(i), image=image) for i, image in enumerate(features)]


@pytest.mark.parametrize("name", [SHARED, ROWS])
def test_evaluation(time_contender, probe, name):
    """Both on torch's default matrix products, and both from the prompts' text."""
    model, processor, features = probe
    subject = sl.Subject(model, processor, fast_matmul=False)
    prompts = [prompt for cluster in clusters(features) for prompt in cluster]

    def shared(prompts):
        return torch.tensor([record.margin for record in subject.score(prompts).records])

    def rows(prompts):
        return torch.cat([oracle.row_margins(model, processor, b) for b in batches(prompts, ROWS_AT_ONCE)])

    margins = shared if name == SHARED else rows
    margins(prompts[:1])
    assert time_contender(EVALUATION, name, partial(margins, prompts), rounds=3).shape == (49 * IMAGES,)


@pytest.mark.parametrize("name", [SHARED, ROWS])
def test_training(time_contender, probe, name):
    """The forward and backward pass of an augmented batch, with the gpu tier's wordings for each question."""
    model, processor, features = probe
    prompts = [
        p for cluster in clusters(features) for p in cluster[:: 49 // GPU.view_count][: GPU.view_count]
    ]
    logits = compute_answer_logits if name == SHARED else oracle.row_logits

    def step(prompts):
        size = len(prompts) if name == SHARED else ROWS_AT_ONCE
        parts = (oracle.gradients(logits, model, processor, batch) for batch in batches(prompts, size))
        return sum(torch.cat([g.flatten() for g in part]) for part in parts) * size / len(prompts)

    step(prompts[:1])
    gradients = time_contender(TRAINING, name, partial(step, prompts), rounds=3)
    assert len(gradients) == model.num_parameters()


@pytest.mark.parametrize(("job", "factor"), [(EVALUATION, 10), (TRAINING, 5)])
def test_sharing_is_faster_and_gives_the_same(timings, job, factor):
    if len(timings[job]) < 2:
        pytest.skip("both ways must run in this session")
    shared, rows = timings[job][SHARED], timings[job][ROWS]
    assert (shared.result - rows.result).abs().max() <= 1e-4 * rows.result.abs().max()
    assert rows.seconds / shared.seconds >= factor
