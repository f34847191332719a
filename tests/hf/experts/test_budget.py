"""The memory budget sees packed experts as the stacks that they stand for."""

import pytest
import torch

from tests.budget.test_tiling import Layer
from tests.harness import on_ranks
from tests.hf.experts.support import KINDS, folder_of, in_four_bits, rounded, with_lora
from zero_ext.budget.estimate import BatchShape, Precision, estimate
from zero_ext.budget.planner.costs import GPU
from zero_ext.budget.tiling import Tiling
from zero_ext.hf.budget import architecture_of
from zero_ext.hf.loading import read_whole


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_is_estimated_as_the_planner_estimates_it(tmp_path, kind):
    def layer_of(model, bits):
        base = with_lora(model).get_base_model()
        cost = estimate(architecture_of(base, base.model.layers), BatchShape(64, 64), Precision(4, 4, bits), GPU)
        return cost.layers[-1].block

    folder = folder_of(tmp_path, kind)
    found, expected = layer_of(in_four_bits(folder), None), layer_of(rounded(folder), 4)
    assert (found.saved, found.peak) == pytest.approx((expected.saved, expected.peak))


@on_ranks(1)
def test_packed_experts_are_tiled(tmp_path):
    read_whole(model := in_four_bits(folder_of(tmp_path, KINDS[0], inner=256)))
    layer, tiling = Layer(model.model.layers[0].mlp), Tiling()
    hidden = torch.randn(1, 512, 64, requires_grad=True)
    torch.testing.assert_close(tiling.around(layer, layer)(hidden), layer(hidden), rtol=1e-4, atol=1e-4)
    assert tiling.spared
