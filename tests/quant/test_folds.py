"""No input that calibration happens to see makes a wrong fold look exact."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from videodit import quant
from videodit.quant.calibration import effort, stages

WIDTH, TOKENS = 32, 16
FOLDS_ONLY = effort.Effort(passes=16, rows=1024, steps=0)


class CrossAttention(nn.Module):
    def __init__(self, heads=4):
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(WIDTH), heads
        self.q, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.q.weight.data *= 4  # sharp attention
        self.v.weight.data *= torch.randn(WIDTH, 1).exp()  # and channels worth reordering
        self.norm.weight.data[::8] = 8

    def forward(self, x, text, mask, gate, skip):
        y = self.norm(x)
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for t in (self.q(y), text, self.v(text))
        )
        attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return x + self.out(attended) + gate * y.roll(1, -1) * skip


class Tower(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x, text, mask=None, gate=1.0, skip=False):
        for block in self.blocks:
            x = block(x, text, mask, gate, skip)
        return x


def batch(**changes):
    return {"x": torch.randn(8, TOKENS, WIDTH), "text": torch.randn(8, TOKENS, WIDTH)} | changes


def folded(dense, batches):
    """Return a copy with the folds that calibration applies, and with no rounding."""
    model, found, fold = copy.deepcopy(dense), copy.deepcopy(dense), stages.Calibration._fold
    state = found.state_dict()

    def fold_and_copy(self, block, *rest):
        kept = fold(self, block, *rest)
        for name, tensor in block.module.state_dict().items():
            state[f"{block.name}.{name}"].copy_(tensor)
        return kept

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages.Calibration, "_fold", fold_and_copy)
        quant.calibrate(model, batches, effort=FOLDS_ONLY)
    return found


@pytest.mark.parametrize(
    ("degenerate", "later"),
    [
        (lambda: {"text": torch.randn(8, 1, WIDTH).repeat(1, TOKENS, 1)}, {}),
        (lambda: {"text": torch.randn(8, 1, WIDTH)}, {}),
        (lambda: {"mask": torch.arange(TOKENS)[None] == 0}, {}),
        (lambda: {"mask": torch.arange(TOKENS)[None] * -1e4}, {}),
        (lambda: {"gate": torch.zeros(()), "skip": True}, {"skip": True}),
    ],
    ids=["equal rows", "one token", "one token unmasked", "an additive mask", "a zero gate"],
)
def test_folds_hold_on_other_inputs_though_every_batch_is_degenerate(degenerate, later):
    dense, new = Tower(CrossAttention(), CrossAttention()), batch(**later)
    found = folded(dense, [batch(**degenerate()) for _ in range(6)])
    torch.testing.assert_close(found(**new), dense(**new), atol=1e-3, rtol=0)
    assert not found.blocks[1].v.weight.equal(dense.blocks[1].v.weight)


def test_folds_hold_on_a_way_that_only_one_batch_takes():
    dense, new = Tower(CrossAttention(), CrossAttention()), batch(skip=True)
    found = folded(dense, [batch(skip=number == 1) for number in range(6)])
    torch.testing.assert_close(found(**new), dense(**new), atol=1e-3, rtol=0)


def test_a_fold_of_one_block_is_left_out_of_a_like_one_that_it_would_change(capsys):
    dense, new = Tower(CrossAttention(heads=1), CrossAttention()), batch()
    found = folded(dense, [batch() for _ in range(4)])
    torch.testing.assert_close(found(**new), dense(**new), atol=1e-3, rtol=0)
    assert "blocks.1" in capsys.readouterr().out


def test_a_norm_that_two_blocks_share_is_not_folded():
    dense = Tower(CrossAttention(), CrossAttention())
    dense.blocks[1].norm = dense.blocks[0].norm
    found, new = folded(dense, [batch() for _ in range(4)]), batch()
    torch.testing.assert_close(found(**new), dense(**new), atol=1e-3, rtol=0)


def test_a_calibration_that_loses_to_plain_rounding_gives_way_to_it(monkeypatch, capsys):
    def spoil(tensors, *rest):
        for tensor in tensors.values():
            tensor += 1
        return 0.0, 0.0

    monkeypatch.setattr(stages, "tune", spoil)
    model, new = Tower(CrossAttention(), CrossAttention()), batch()
    quant.prepare(rounded := copy.deepcopy(model))
    quant.calibrate(model, [batch() for _ in range(4)], effort=effort.Effort(16, 1024, 1))
    assert model(**new).equal(rounded(**new))
    assert "only rounded" in capsys.readouterr().out
