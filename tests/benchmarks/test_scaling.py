"""Ten times the prompts takes at most 11 times the time, and 1.3 times the peak memory."""

from dataclasses import replace

import numpy as np
import pytest

from tests.benchmarks.workloads import create_chat_prompts, workload

JOB, FEW, MANY = "scaling", 64, 640


def scaled(count):
    """Even the few fill more than one batch."""
    return replace(
        workload("paper"), prompts=create_chat_prompts(count), features=workload("paper").features[:2]
    )


@pytest.mark.parametrize("count", [FEW, MANY])
def test_studylib(time_contender, count):
    assert time_contender(JOB, f"studylib, {count} prompts", scaled(count).run_studylib).shape == (3, count)


def test_ten_times_the_prompts(timings):
    if len(timings[JOB]) < 2:
        pytest.skip("both sizes must run in this session")
    few, many = (timings[JOB][f"studylib, {count} prompts"] for count in (FEW, MANY))
    np.testing.assert_allclose(many.result[:, :FEW], few.result, rtol=0, atol=1e-3)
    assert many.seconds / few.seconds <= 11
    if few.growth is not None:
        weights = scaled(FEW).weight_bytes()
        assert (weights + many.growth) / (weights + few.growth) <= 1.3
