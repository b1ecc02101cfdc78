import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.support.chunks import flat_pieces
from tests.support.linears import linear
from videodit.quant import quantize_nvfp4
from videodit.quant.damping import damp


def pulled(weight, rate):
    width = weight.shape[1]
    return weight.lerp(
        quantize_nvfp4(F.pad(weight, (0, -width % 16))).dequantize()[:, :width], rate
    )


def test_weights_move_that_share_of_the_way_and_nothing_else_does():
    layer, prepared = linear("nvfp4_qat")
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    prepared.damp(0.25)
    assert torch.equal(layer.weight, pulled(weight, 0.25))
    assert torch.equal(layer.bias, bias)
    layer.half()
    prepared.damp(1.0)
    assert layer.weight[0, :16].abs().unique().numel() <= 8


@given(width=st.sampled_from([16, 40, 64]), cuts=st.lists(st.integers(0, 500), max_size=6))
def test_a_weight_that_is_cut_anywhere_between_ranks_moves_as_a_whole_one(width, cuts):
    weight = torch.randn(5, width, generator=torch.Generator().manual_seed(sum(cuts)))
    expected, messages = pulled(weight, 0.5), []
    for chunk in flat_pieces(weight.clone(), cuts):
        damp([chunk], 0.0, lambda own: messages.append(own) or [own])
    for chunk in flat_pieces(weight, cuts):
        damp([chunk], 0.5, lambda own: messages)
    torch.testing.assert_close(weight, expected, rtol=0, atol=1e-6)
