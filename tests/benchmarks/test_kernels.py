"""The matrix product that bounds everything else. No network."""

from functools import partial

import pytest
import torch

from studylib.models import precision

TOKENS, WIDTH = 1536, 576


@pytest.fixture(scope="module")
def states():
    return torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["studylib", "torch"])
def test_the_matrix_product(time_contender, states, name):
    linear = partial(precision.multiply_upcast, onednn=name == "studylib" and precision.HAS_ONEDNN)
    with torch.no_grad():
        torch.testing.assert_close(linear(states, states), states @ states.T, rtol=1e-4, atol=1e-3)
        flops = 2 * TOKENS * TOKENS * WIDTH
        time_contender(f"product, {flops / 1e9:.2f} GFLOP", name, lambda: linear(states, states), rounds=20)
