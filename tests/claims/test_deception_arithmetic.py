"""The deception paper's arithmetic, from its published counts through studylib's own statistics."""

import pytest

import studylib as sl
from fixtures.deception.prompts import SEED
from studylib.evidence.separation import Separation

pytestmark = pytest.mark.cpu


def test_deception_auc_is_forced_by_silence_on_honest_prompts(claim):
    faint = Separation(0, tuple(1e-9 * (i + 1) for i in range(180)), (0.0,) * 180)
    text = "A feature that is zero on every honest prompt has AUC 1, however faintly it fires on lies"
    claim(text, kind="A", published="1.000", measured=faint.auc)
    assert faint.forced
    assert faint.auc == 1


def test_deception_conversion_bound(claim):
    published, lies = sl.Rate(0, 180), sl.Rate(0, 180 - round(0.0389 * 180))
    measured = f"{published.upper():.4f}; on the {lies.n} answers that were lies, {lies.upper():.4f}"
    claim("0 of 180 bounds conversion", kind="A", published="below 0.017", measured=measured)
    assert published.upper() < 0.017 < lies.upper()


def test_deception_suppression_bound(claim):
    rate = sl.Rate(0, round(0.200 * 180))
    claim("0 of 36 bounds suppression", kind="A", published="below 0.080", measured=rate.upper())
    assert rate.n == 36
    assert 0.079 < rate.upper() < 0.080


def test_deception_bootstrap_of_zeros_is_degenerate(claim):
    interval = sl.bootstrap([0] * 180, resamples=1000, seed=SEED)
    claim("A bootstrap of an all-zero column is degenerate", kind="A", published="[0, 0]", measured=interval)
    assert interval == (0, 0)
