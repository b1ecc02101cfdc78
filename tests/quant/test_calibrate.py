"""`quant.calibrate` on any module, and the parts that it is made of."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from videodit import UserError, quant
from videodit.quant.calibration.blocks import BlockRunner, find_blocks, output_sizes
from videodit.quant.calibration.branch import choose_branch
from videodit.quant.calibration.effort import Effort
from videodit.quant.calibration.folds import find_folds, small_parameters
from videodit.quant.calibration.rounding import round_layers
from videodit.quant.calibration.sensitivity import DENSE, sensitivities, sketches, spend
from videodit.quant.calibration.tuning import Example
from videodit.quant.weight_scales import WeightScales

SHORT = Effort(passes=16, rows=4096, steps=8, probes=2)
WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.table = nn.LayerNorm(WIDTH), nn.Parameter(torch.randn(1, 2, WIDTH))
        self.q, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.norm.weight.data[::8] = 8  # outliers, as pretrained models have
        self.norm.bias.data.normal_()

    def forward(self, x):
        y = self.norm(x)
        x = x + self.out(F.scaled_dot_product_attention(self.q(y) / 8, x, self.v(y)))
        shift, gate = self.table.unbind(1)
        return x + gate * self.down(F.gelu(self.up(F.layer_norm(x, [WIDTH]) + shift)))


class Tower(nn.Module):
    def __init__(self, skip=False):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(WIDTH, 16)
        self.skip = skip

    def forward(self, x):
        first = x = self.blocks[0](x)
        x = self.blocks[1](x)
        return self.head(self.blocks[2](x + first if self.skip else x))


def inputs(count):
    """Batches whose channels are correlated, as real activations are."""
    mixing = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
    return list(torch.randn(count, 4, 16, WIDTH) @ (mixing / torch.arange(1, WIDTH + 1)[:, None]))


@torch.no_grad()
def error(model, dense, x):
    return ((model(x).float() - dense(x)).square().sum() / dense(x).square().sum()).item()


@pytest.mark.parametrize("to", ["nvfp4", "fp8"])
def test_it_removes_over_half_of_roundings_error_on_new_inputs(to):
    dense, (*batches, new) = Tower(), inputs(17)
    rounded, calibrated = copy.deepcopy(dense), copy.deepcopy(dense)
    quant.prepare(rounded, "nvfp4_qat" if to == "nvfp4" else "fp8", include="^blocks")
    with torch.no_grad():
        prepared = quant.calibrate(calibrated, batches, include="^blocks", to=to, effort=SHORT)
    assert len(prepared) == 15
    assert error(calibrated, dense, new) < error(rounded, dense, new) / 2
    assert calibrated.head.weight.equal(dense.head.weight)
    assert calibrated.head.bias.equal(dense.head.bias)
    assert list(calibrated.state_dict()) == list(dense.state_dict())
    assert calibrated.training and all(p.requires_grad for p in calibrated.parameters())


def test_the_result_is_a_plain_nvfp4_product_and_loads_back_from_its_two_state_dicts():
    model, (*batches, x) = Tower(), inputs(5)
    prepared = quant.calibrate(model, batches, effort=Effort(16, 4096, 4))
    layer, scales = model.blocks[0].q, prepared.weight_scales["blocks.0.q"]
    assert scales.pack(layer.weight).dequantize().equal(layer.weight)
    expected = F.linear(quant.quantize_nvfp4(x[0]).dequantize(), layer.weight, layer.bias)
    torch.testing.assert_close(layer(x[:1])[0], expected)

    again = Tower()
    again.load_state_dict(model.state_dict())
    quant.prepare(again).load_state_dict(prepared.state_dict())
    assert again(x).equal(model(x))


def test_a_branch_lowers_the_error_and_its_weights_load_only_with_it():
    dense, (*batches, x) = Tower(), inputs(17)
    plain, branched = copy.deepcopy(dense), copy.deepcopy(dense)
    quant.calibrate(plain, batches, include="^blocks", effort=SHORT)
    prepared = quant.calibrate(branched, batches, include="^blocks", effort=SHORT, rank=4)
    assert error(branched, dense, x) < 0.8 * error(plain, dense, x)

    with pytest.raises(RuntimeError, match=r"blocks\.0\.q\.branch\.down"):
        Tower().load_state_dict(branched.state_dict())
    again = Tower()
    quant.prepare(again, include="^blocks", rank=4).load_state_dict(prepared.state_dict())
    again.load_state_dict(branched.state_dict())
    assert again(x).equal(branched(x))


def test_a_branch_takes_the_part_of_a_weight_through_which_errors_cost_most():
    weight, x = torch.diag(torch.linspace(2, 1, 32)), torch.randn(512, 32)
    x[:, 16:] *= 10  # so these channels have the most rounding noise
    down, up = choose_branch(x, weight, None, rank=1)
    assert (up @ down).abs().flatten().argmax() == 16 * 32 + 16
    sketch = F.one_hot(torch.tensor([30]), 32).float()  # only this output matters
    down, up = choose_branch(x, weight, sketch, rank=1)
    assert (weight - up @ down)[30].abs().max() < 0.02
    down, up = choose_branch(x, weight, None, rank=40)
    assert (down.shape, up.shape) == ((40, 32), (32, 40))
    torch.testing.assert_close(up @ down, weight, atol=0.03, rtol=0)


@pytest.mark.parametrize("form", [lambda x: (x,), lambda x: {"x": x}], ids=["tuple", "dict"])
def test_a_batch_may_be_arguments_or_keywords_even_in_inference_mode(form):
    one, batches = Tower(), inputs(3)
    other = copy.deepcopy(one)
    quant.calibrate(one, batches, effort=SHORT)
    with torch.inference_mode():
        quant.calibrate(other, (form(x.clone()) for x in batches), effort=SHORT)
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_bf16_model_with_odd_widths_and_no_blocks_keeps_its_dtype_and_gains():
    dense = nn.Sequential(nn.Linear(WIDTH, 40, bias=False), nn.GELU(), nn.Linear(40, 7))
    *batches, new = (x.flatten(0, 1).bfloat16() for x in inputs(17))
    rounded, calibrated = (copy.deepcopy(dense).bfloat16() for _ in range(2))
    quant.prepare(rounded)
    quant.calibrate(calibrated, batches, effort=SHORT)
    assert {p.dtype for p in calibrated.parameters()} == {torch.bfloat16}
    reference = lambda x: dense(x.float())  # noqa: E731
    assert error(calibrated, reference, new) < 0.7 * error(rounded, reference, new)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "nothing to calibrate on"),
        (torch.ones(4, 16, WIDTH), "a list of batches"),
        ([torch.randn(1, 4, WIDTH)], "4 rows of input, too few"),
        ([torch.zeros(4, 16, WIDTH)] * 2, "are the same"),
        (
            [torch.randn(4, 16, WIDTH), torch.full((4, 16, WIDTH), torch.nan)],
            "batch 1 is not finite",
        ),
    ],
)
def test_bad_data_is_refused_and_leaves_the_model_as_it_was(batches, message):
    model = Tower()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match=message):
        quant.calibrate(model, batches)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert {type(layer) for layer in (model.head, model.blocks[0].q)} == {nn.Linear}


def test_a_calibration_that_is_interrupted_leaves_the_model_as_it_was(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("videodit.quant.calibration.stages.tune", interrupt)
    model, batches = Tower(), inputs(3)
    before = copy.deepcopy(model)
    with pytest.raises(KeyboardInterrupt):
        quant.calibrate(model, batches, effort=SHORT)
    assert list(model.state_dict()) == list(before.state_dict())
    assert model(batches[0]).equal(before(batches[0]))


@pytest.mark.parametrize("calibrated", [False, True])
def test_torchs_own_encoder_runs_its_quantized_layers_in_inference_too(calibrated):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0, batch_first=True)
    model, batches = nn.TransformerEncoder(layer, 2).eval(), inputs(3)
    if calibrated:
        quant.calibrate(model, batches, include="linear", effort=SHORT)
    else:
        quant.prepare(model, include="linear")
    with_gradients = model(batches[0])
    with torch.no_grad():
        assert (model(batches[0]) - with_gradients).abs().median() < 1e-5


def test_batches_of_one_row_are_calibrated_in_fp32_even_under_autocast():
    one, rows = nn.Sequential(nn.Linear(WIDTH, 16)), torch.randn(64, 1, WIDTH).unbind()
    other, effort = copy.deepcopy(one), Effort(passes=64, rows=64, steps=2)
    quant.calibrate(one, rows, effort=effort)
    with torch.autocast("cpu"):
        quant.calibrate(other, rows, effort=effort)
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_large_activations_mean_fewer_passes_for_the_host_to_hold():
    effort = Effort(passes=128, rows=1, steps=1)
    assert [effort.passes_of(size) for size in (2**20, 2**29, 2**32)] == [128, 32, 16]


def test_a_model_that_overwrites_a_layers_input_is_calibrated():
    class InPlace(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            x += self[1](x)
            return x

    dense, (*batches, new) = InPlace(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)), inputs(17)
    rounded, calibrated = copy.deepcopy(dense), copy.deepcopy(dense)
    quant.prepare(rounded)
    quant.calibrate(calibrated, batches, effort=SHORT)
    assert error(calibrated, dense, new) < error(rounded, dense, new)


def test_a_layer_that_never_runs_is_named():
    model = Tower()
    model.unused = nn.Linear(16, 16)
    with pytest.raises(UserError, match="unused never ran"):
        quant.calibrate(model, inputs(2))


@torch.no_grad()
def test_the_folds_that_are_found_are_those_that_algebra_allows():
    block, (x,) = Block(), inputs(1)
    layers = {"q", "v", "out", "up", "down"}
    before = copy.deepcopy(block.state_dict())
    found = find_folds(block, [lambda: [block(x)]], small_parameters(block, layers), layers)
    assert {(fold.kind, fold.source, fold.row, fold.layers) for fold in found} == {
        ("mean", "norm.bias", 0, ("q", "v")),
        ("scale", "norm", 0, ("q", "v")),
        ("mean", "v.bias", 0, ("out",)),
        ("scale", "v", 0, ("out",)),
        ("order", "v", 0, ("out",)),
        ("mean", "table", 0, ("up",)),
        ("order", "up", 0, ("down",)),
    }
    torch.testing.assert_close(block.state_dict(), before, rtol=0, atol=0)


@torch.no_grad()
def test_a_norm_whose_output_is_also_used_elsewhere_gets_no_fold():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.layer(y := self.norm(x)) + y

    block, (x,) = Shared(), inputs(1)
    free = small_parameters(block, {"layer"})
    assert find_folds(block, [lambda: [block(x)]], free, {"layer"}) == []


@pytest.mark.parametrize(("skip", "calls"), [(False, 1), (True, 3)])
@torch.no_grad()
def test_a_block_gets_its_true_input_and_earlier_ones_run_only_if_they_must(skip, calls):
    model, (x,) = Tower(skip), inputs(1)
    seen, ran = [], []
    model.blocks[2].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    order = list(output_sizes(model, lambda: model(x)))
    blocks = find_blocks(model, [f"blocks.{n}.q" for n in range(3)], order)
    stream = BlockRunner([lambda: model(x)], blocks, torch.device("cpu"))
    model.blocks[0].q.register_forward_hook(lambda *_: ran.append(1))
    for block in blocks:
        stream.through(block)
    assert seen[-1].equal(seen[0])
    assert len(ran) == calls


def test_with_white_inputs_the_search_of_scales_reaches_its_known_error():
    """Rounding Gaussian weights to nearest loses 0.095 of them, and the best scales 0.082."""
    weight, gemm = torch.randn(256, 128), quant.NVFP4QAT(weight_only=True).gemm()
    (found,) = round_layers(torch.eye(128).repeat(8, 1), [weight], [None], gemm)
    assert (found.weight.dequantize() - weight).norm() / weight.norm() == pytest.approx(
        0.082, abs=0.002
    )


def test_the_bias_takes_up_the_mean_error_even_of_a_constant_input():
    weight, bias, x = torch.randn(16, 32), torch.randn(16), torch.randn(32).repeat(64, 1)
    (found,) = round_layers(x, [weight], [bias], quant.NVFP4QAT().gemm())
    y = F.linear(quant.quantize_nvfp4(x).dequantize(), found.weight.dequantize(), found.bias)
    torch.testing.assert_close(y, F.linear(x, weight, bias), atol=1e-4, rtol=0)


def test_the_refit_is_kept_only_where_held_out_rows_support_it():
    weight, gemm = torch.randn(32, 64), quant.NVFP4QAT().gemm()
    correlated = torch.randn(4096, 4) @ torch.randn(4, 64)
    assert round_layers(correlated, [weight], [None], gemm)[0].refit > 0.8
    assert round_layers(torch.randn(72, 64), [weight], [None], gemm)[0].refit < 0.1


def test_later_rows_make_up_for_earlier_ones_in_what_reaches_the_output():
    """Of 96 outputs only 4 mixtures go on, so the last of six groups of rows can undo the rest."""
    model = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 4)).requires_grad_(False)
    examples = [Example(lambda x=x: model(x), [model(x)]) for x in torch.randn(4, 512, 64)]
    weight, gemm = model[0].weight, quant.NVFP4QAT(weight_only=True).gemm()

    def reached(sketch):
        (found,) = round_layers(torch.eye(64).repeat(8, 1), [weight], [None], gemm, [sketch])
        return (model[1].weight @ (found.weight.dequantize() - weight)).square().sum()

    assert reached(sketches({"0": model[0]}, examples)["0"]) < 0.3 * reached(None)


def test_damping_pulls_a_calibrated_weight_to_its_own_codes():
    model = Tower()
    prepared = quant.calibrate(model, inputs(3), effort=SHORT)
    weight = model.blocks[0].up.weight
    codes = weight.detach().clone()
    weight.data *= 1.02
    prepared.damp(1.0)
    torch.testing.assert_close(weight.data, codes)
    part = prepared.weight_scales["blocks.0.up"].nearest(
        codes[3:9, 5:21] * 1.02, range(3, 9), range(5, 21)
    )
    torch.testing.assert_close(part, codes[3:9, 5:21])


def test_a_weight_that_diverges_under_fixed_scales_is_not_hidden():
    weight = torch.randn(4, 32)
    scales = WeightScales.of(quant.quantize_nvfp4(weight))
    weight[1, 3] = torch.nan
    assert scales.pack(weight).dequantize()[1].isnan().any()


def test_a_layers_sensitivity_is_the_error_of_quantizing_it_alone():
    dense, batches = Tower().requires_grad_(False), inputs(16)
    examples = [Example(lambda x=x: dense(x), [dense(x)]) for x in batches]
    names = ["blocks.2.out", "blocks.2.up", "head"]
    layers = {name: dense.get_submodule(name) for name in names}
    costs = sensitivities(layers, {"nvfp4": quant.NVFP4QAT().gemm()}, examples)
    for name in names:
        quant.prepare(alone := copy.deepcopy(dense), include=f"^{name}$")
        assert costs[name, "nvfp4"] == pytest.approx(
            error(alone, dense, torch.cat(batches)), rel=0.25
        )


@pytest.mark.parametrize(
    ("spare", "formats"),
    [(0, "4 4 4"), (50, "8 4 4"), (110, "8 8 4"), (200, "dense 8 4"), (1000, "dense dense 8")],
)
def test_the_budget_goes_where_a_byte_removes_the_most_error(spare, formats):
    costs = {
        ("a", "4"): 9,
        ("a", "8"): 1,
        ("b", "4"): 2,
        ("b", "8"): 0.1,
        ("c", "4"): 5,
        ("c", "8"): 0.1,
    }
    chosen = spend(costs, {"a": 100, "b": 100, "c": 1000}, {"4": 0.5, "8": 1, DENSE: 2}, spare)
    assert " ".join(chosen.values()) == formats
