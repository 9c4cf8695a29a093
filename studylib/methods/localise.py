"""Where a model decides its flips: the audit, the sweep and both lenses in one call."""

import random
from collections.abc import Sequence

from studylib.engine.subject import Subject
from studylib.evidence.localisation import Localisation
from studylib.methods.audit import audit, flipped_pairs
from studylib.methods.lens import ContrastLens, Lens, LogitLens, read_lenses
from studylib.methods.transplant import sweep
from studylib.prompts.prompt import Prompt

MAX_LENS_PROMPTS = 256  # prompts behind the cheap lens's mean gradient


def localise(
    subject: Subject,
    prompts: Sequence[Prompt],
    *,
    positive: str = "yes",
    lens: Lens | None = None,
    most_pairs: int = 200,
    controls: int = 20,
) -> Localisation:
    """`lens` defaults to the cheap form. It is fitted, and the sweep runs, on seeded samples."""
    if most_pairs < 1:
        raise ValueError(f"most_pairs must be at least 1, not {most_pairs}.")
    rng, audited = random.Random(subject.seed), audit(subject, prompts, positive=positive)
    pairs = flipped_pairs(audited, prompts)
    pairs = rng.sample(pairs, min(most_pairs, len(pairs)))
    if lens is None:
        lens = ContrastLens.fit(
            subject, rng.sample(list(prompts), min(MAX_LENS_PROMPTS, len(prompts))), positive=positive
        )
    readings = read_lenses(subject, prompts, audited, [lens, LogitLens()])
    return Localisation(audited, sweep(subject, pairs, controls=controls), *readings)
