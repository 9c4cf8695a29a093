"""The statistics against brute force, closed forms and simulation."""

from itertools import product
from math import comb, inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from studylib.evidence.stats import (
    ClusteredSample,
    Rate,
    auc,
    bootstrap,
    compute_quantized_sign_flip_p,
    sign_flip_p,
)

pytestmark = pytest.mark.cpu
quick = settings(max_examples=40, deadline=None, derandomize=True)
counts = st.integers(1, 200).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))
scores = st.lists(st.integers(-3, 3), min_size=1, max_size=9)


def chance(hits, n, p):
    return sum(comb(n, k) * p**k * (1 - p) ** (n - k) for k in hits)


@quick
@given(counts, st.sampled_from([0.8, 0.95, 0.999]))
def test_a_bound_is_the_rate_at_which_the_count_is_just_that_unlikely(count, confidence):
    hits, n = count
    lower, upper = Rate(hits, n).lower(confidence), Rate(hits, n).upper(confidence)
    assert 0 <= lower <= hits / n <= upper <= 1
    assert chance(range(hits, n + 1), n, lower) == pytest.approx(1 - confidence if hits else 1)
    assert chance(range(hits + 1), n, upper) == pytest.approx(1 - confidence if hits < n else 1)


@pytest.mark.parametrize("n", [1, 7, 60])
def test_each_bound_covers_every_true_rate(n):
    hits, truths = np.arange(n + 1), np.linspace(0, 1, 201)[:, None]
    lower, upper = np.array([(Rate(k, n).lower(), Rate(k, n).upper()) for k in hits]).T
    for missed in (lower > truths, upper < truths):
        assert 0.03 < (stats.binom.pmf(hits, n, truths) * missed).sum(1).max() <= 0.05 + 1e-9


@quick
@given(counts, st.integers(2, 9))
def test_repeating_every_observation_leaves_the_bounds_alone(count, repeats):
    hits, n = count
    clusters = list(range(n)) * repeats
    once, repeated = Rate(hits, n), Rate.of((c < hits for c in clusters), clusters)
    assert (repeated.value, repeated.lower(), repeated.upper()) == (once.value, once.lower(), once.upper())


@quick
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=40))
def test_clusters_never_narrow_the_bounds(rows):
    hits, clusters = zip(*rows, strict=True)
    clustered, independent = Rate.of(hits, clusters), Rate(sum(hits), len(rows))
    assert clustered.lower() <= independent.lower()
    assert clustered.upper() >= independent.upper()
    assert (clustered.units or clustered.n) <= len(set(clusters))


@pytest.mark.parametrize(
    "sizes", [(9, 1, 1, 1, 1, 1, 1, 1), (8, 7, 6, 5, 4, 3, 2, 1), (5, 5, 5, 5, 1, 1, 1, 1)]
)
def test_bounds_cover_when_unequal_clusters_each_act_as_one(sizes):
    clusters, truths = np.repeat(range(len(sizes)), sizes), np.linspace(0, 1, 101)
    missed = np.zeros((2, len(truths)))
    for outcome in map(np.array, product([False, True], repeat=len(sizes))):
        rate = Rate.of(outcome[clusters], clusters)
        weight = truths ** outcome.sum() * (1 - truths) ** (~outcome).sum()
        missed += weight * np.array([rate.lower() > truths, rate.upper() < truths])
    assert 0 < missed.max() <= 0.05 + 1e-9


@quick
@given(st.lists(st.integers(-20, 20), max_size=9))
def test_the_sign_flip_test_counts_every_assignment_of_signs(differences):
    sums = [np.dot(signs, differences) for signs in product([-1, 1], repeat=len(differences))]
    assert sign_flip_p(differences) == pytest.approx(np.mean(np.array(sums) >= sum(differences)))


def test_the_sign_flip_test_holds_at_thousands_of_prompts():
    expected = stats.binomtest(1560, 3000, alternative="greater").pvalue
    assert sign_flip_p([20] * 1560 + [-20] * 1440) == pytest.approx(expected)
    assert sign_flip_p([*range(1, 21)] * 100) == pytest.approx(0, abs=1e-12)


@quick
@given(scores, scores)
def test_auc_counts_pairs_and_half_the_ties(positive, negative):
    wins = [(a > b) + (a == b) / 2 for a in positive for b in negative]
    assert auc(positive, negative) == pytest.approx(np.mean(wins))


def build_sample(values, repeats=1):
    return ClusteredSample.from_values(np.repeat(values, repeats), np.arange(len(values)).repeat(repeats))


@quick
@given(counts.filter(lambda count: count[1] > 1))
def test_the_limit_of_a_mean_of_zeros_and_ones_is_clopper_pearson(count):
    hits, n = count
    expected = stats.binomtest(hits, n).proportion_ci()
    assert build_sample(np.arange(n) < hits).compute_interval((0, 1)) == pytest.approx(tuple(expected))


def test_the_limit_of_a_bounded_mean_is_close_to_gaffkes_bound_by_simulation():
    rng = np.random.default_rng(0)
    values = rng.beta(1, 4, 40)
    expected = np.quantile(rng.dirichlet(np.ones(41), 20_000) @ [*values, 1], 0.975)
    assert build_sample(values).compute_upper_limit(1) == pytest.approx(expected, rel=0.02)


def test_the_interval_of_a_mean_follows_units_and_ignores_repeats():
    values = np.random.default_rng(0).exponential(size=30)
    low, high = build_sample(values).compute_interval()
    assert low < values.mean() < high
    assert build_sample(7 - 3 * values, repeats=9).compute_interval() == pytest.approx(
        (7 - 3 * high, 7 - 3 * low)
    )
    assert build_sample([2.0], repeats=9).compute_interval() == (-inf, inf)


@pytest.mark.parametrize("count", [12, 200, 400])
def test_the_quantized_sign_flip_test_agrees_with_scipy(count):
    values = np.random.default_rng(count).normal(count**-0.5, size=count)
    expected = stats.permutation_test(
        [values], np.mean, permutation_type="samples", alternative="greater", rng=0
    )
    assert compute_quantized_sign_flip_p(values, 1e-9) == pytest.approx(expected.pvalue, abs=0.015)


def test_the_bootstrap_agrees_with_scipy_and_follows_its_seed():
    values = np.random.default_rng(0).exponential(size=80)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=1).confidence_interval
    assert bootstrap(values, resamples=4000) == pytest.approx(tuple(expected), abs=0.02)
    assert bootstrap(values) == bootstrap(values) != bootstrap(values, seed=1)
    assert bootstrap([0.5] * 9) == (0.5, 0.5)


def test_the_bootstrap_resamples_whole_clusters():
    values = np.random.default_rng(0).normal(size=30)
    assert bootstrap(values.repeat(9), clusters=np.arange(30).repeat(9)) == pytest.approx(bootstrap(values))
    assert np.ptp(bootstrap(values.repeat(9))) < np.ptp(bootstrap(values)) / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Rate(3, 2), "not 3 of 2"),
        (lambda: Rate(0, 0), "not 0 of 0"),
        (lambda: Rate(1, 2).upper(95), "such as 0.95, not 95"),
        (lambda: auc([], [1]), "at least one value"),
        (lambda: auc([1], [nan]), "NaN"),
        (lambda: bootstrap([1, inf]), "infinite"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
