"""The paraphrase paper's arithmetic, from its published flip rates through studylib's own statistics."""

from math import comb
from statistics import fmean, pstdev

import pytest

from studylib.evidence.seeds import cliffs_delta, is_ascending

pytestmark = pytest.mark.cpu
BY_SEED = {
    "augmented": (0.0375, 0.0635, 0.059, 0.0505, 0.0555, 0.0525, 0.033, 0.0355),
    "canonical": (0.642, 0.5195, 0.58, 0.5775, 0.73, 0.7605, 0.686, 0.8705),
    "adversarial": (0.8975, 0.876, 0.899, 0.881, 0.8755, 0.86, 0.874, 0.9055),
}


def test_paraphrase_regime_means(claim):
    published = "4.8 ± 1.1, 67.1 ± 10.7, 88.4 ± 1.5"
    measured = ", ".join(
        f"{100 * fmean(rates):.1f} ± {100 * pstdev(rates):.1f}" for rates in BY_SEED.values()
    )
    claim("Flip %: augmented < canonical < adversarial", kind="A", published=published, measured=measured)
    assert measured == published
    assert is_ascending(BY_SEED.values())


def test_paraphrase_coverage_factor(claim):
    factor = fmean(BY_SEED["canonical"]) / fmean(BY_SEED["augmented"])
    claim("Coverage cuts flips by a large factor", kind="A", published=14, measured=factor)
    assert round(factor) == 14


@pytest.mark.parametrize("other", ["canonical", "adversarial"])
def test_paraphrase_cliffs_delta(claim, other):
    delta = cliffs_delta(BY_SEED["augmented"], BY_SEED[other])
    text = f"Cliff's delta of the flip rate, augmented against {other}"
    claim(text, kind="A", published="-1.00 (on the spread ratio)", measured=vars(delta))
    assert delta.value == -1
    assert delta.p == pytest.approx(2 / comb(16, 8))
