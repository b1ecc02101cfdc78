"""Split layers against whole ones, on the same inputs."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import videodit
from tests.support.fp4 import relative_error
from tests.support.layouts import SHARED
from tests.support.runs import QAT
from videodit.assembly import meta_model
from videodit.cluster.placement import Placement
from videodit.cluster.processes import run_ranks
from videodit.cluster.world import World
from videodit.core.chunks import as_chunks, fill
from videodit.extend import attention
from videodit.parallel import context
from videodit.parallel.context import TokenSplit
from videodit.parallel.local_shards import chunks_of, local_shards_of
from videodit.parallel.mesh import Group, Mesh, MeshShape
from videodit.parallel.strategy import allocate
from videodit.quant import paired
from videodit.training.train import PRELOAD

CPU, CI = torch.device("cpu"), pytest.mark.ci


def whole_and_split(mesh, *overrides):
    config, models = videodit.compose([*SHARED, *overrides]), []
    for own in (Mesh(), mesh):
        model, prepared = meta_model(config.model, config.precision, "transformer")
        if own is mesh:
            config.model.split(model, mesh)
        allocate(model, CPU)
        torch.manual_seed(0)
        initial = config.model.initial_weights("transformer", 0)
        weights = [(name, w + 0.05 * torch.randn_like(w)) for name, w in initial]
        fill(chunks_of(local_shards_of(model, own)), as_chunks(weights))
        models.append(model)
    return *models, prepared


def layer_errors(placement):
    """Each sample has one outlier, on one rank, so a scale that was not shared would show."""
    world = World.join(placement, CPU, "gloo")
    mesh = Mesh(MeshShape(ulysses=2, tensor=2), world)
    whole, split, prepared = whole_and_split(mesh, *QAT)
    errors = {}
    for name in prepared:
        layer, part = whole.get_submodule(name), split.get_submodule(name)
        x = torch.randn(2, 25, layer.in_features)
        x[0, 0, 0], x[1, -1, -1] = 37.0, -91.0
        is_text = name.endswith(("attn2.to_k", "attn2.to_v"))
        tokens = (lambda y: y) if is_text else TokenSplit(mesh, 25).own

        def own(y, width, tokens=tokens):
            return tokens(y).split(width, dim=2)[mesh.tensor.rank if width < y.shape[2] else 0]

        found = part(own(x, part.in_features))
        apart = relative_error(found, own(layer(x), part.out_features))
        with paired(whole), paired(split):
            found, expected = part(own(x, part.in_features)), own(layer(x), part.out_features)
        assert relative_error(expected, own(layer(x), part.out_features)) > 0.01
        errors[name] = float(max(apart, relative_error(found, expected)))
    return world.all_gather(errors)


def test_every_split_nvfp4_layer_computes_its_part_of_the_whole_one_paired_or_not():
    ranks = run_ranks(Placement.detect(4, 1), layer_errors, PRELOAD)
    assert [len(errors) for errors in ranks] == [20] * 4
    assert max(error for errors in ranks for error in errors.values()) < 1e-6


def per_token_error(placement):
    mesh = Mesh(MeshShape(ring=2), World.join(placement, CPU, "gloo"))
    whole, split, _ = whole_and_split(mesh)
    inputs = (torch.randn(2, 40, 1, 6, 10), 1000 * torch.rand(2, 15))
    inputs = (*inputs, torch.randn(2, 4, whole.config.text_dim))
    return float(relative_error(split(*inputs).sample, whole(*inputs).sample))


def test_timesteps_for_each_token_are_split_with_the_tokens():
    assert run_ranks(Placement.detect(2, 1), per_token_error, PRELOAD) < 1e-5


def joint_attention_errors(placement, ulysses, ring):
    """25 split tokens and 6 whole ones, against SDPA on all 31 in one process."""
    world = World.join(placement, CPU, "gloo")
    mesh = Mesh(MeshShape(ulysses=ulysses, ring=ring), world)
    split = TokenSplit(mesh, 25, whole=6)
    torch.manual_seed(0)
    qkv, grad = torch.randn(3, 3, 31, 2, 16, requires_grad=True), torch.randn(3, 31, 2, 16)
    keys = torch.arange(31)
    # Padded at the end; without the first rank's keys; and without the last rank's.
    mask = torch.stack([keys < 28, keys >= 14, keys < 9])[:, None, None]
    expected = F.scaled_dot_product_attention(*qkv.transpose(2, 3), mask).transpose(1, 2)
    (expected_grad,) = torch.autograd.grad(expected, qkv, grad)

    own = [torch.cat([split.own(x), x[:, 25:]], dim=1) for x in qkv]
    out = attention(*own, mask, split)
    found = torch.cat([split.join(out[:, :-6]), out[:, -6:]], dim=1)
    (found_grad,) = torch.autograd.grad(found, qkv, grad)
    mean_grad = mesh.context.sum(found_grad) / mesh.context.size  # as weights' gradients are
    errors = (
        relative_error(found.detach(), expected.detach()),
        relative_error(mean_grad, expected_grad),
    )
    return world.all_gather(float(max(errors)))


@pytest.mark.parametrize(
    ("ulysses", "ring"), [pytest.param(2, 1, marks=CI), pytest.param(1, 2, marks=CI), (2, 2)]
)
def test_masked_joint_attention_over_split_tokens_equals_masked_sdpa(ulysses, ring):
    work = partial(joint_attention_errors, ulysses=ulysses, ring=ring)
    assert max(run_ranks(Placement.detect(ulysses * ring, 1), work, PRELOAD)) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_ring_kernels_apply_a_key_padding_mask(monkeypatch, device, dtype, tolerance):
    monkeypatch.setattr(Group, "pass_on", lambda self, x, shape: lambda: x)
    qkv = torch.randn(3, 2, 37, 3, 64, device=device).to(dtype).requires_grad_()
    keep, grad = torch.rand(2, 37, device=device) < 0.7, torch.randn_like(qkv[0])
    found = context.ring_attention(*qkv, Group(), [37], keep)
    expected = F.scaled_dot_product_attention(*qkv.double().transpose(2, 3), keep[:, None, None])
    expected = expected.transpose(1, 2)
    assert relative_error(found.double(), expected) < tolerance
    grads = [torch.autograd.grad(out, qkv, grad.to(out))[0].double() for out in (found, expected)]
    assert relative_error(*grads) < tolerance


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_ring_kernels_merge_uneven_stretches_into_plain_attention(
    monkeypatch, device, dtype, tolerance
):
    """One process plays one rank's queries, and is handed the stretches that would go round."""
    q, k, v, grad = (torch.randn(2, n, 3, 64, device=device).to(dtype) for n in (37, 101, 101, 37))
    exact = [x.double().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*exact).transpose(1, 2)
    expected.backward(grad.double())

    kv = torch.stack([k, v])
    monkeypatch.setattr(context, "_go_round", lambda *_: iter(kv.split([34, 34, 33], dim=2)))
    sent = []

    def pass_on(self, x, shape):
        sent.append(x)
        return lambda: x.new_zeros(*x.shape[:2], [34, 33, 34][len(sent) - 1], *x.shape[3:])

    monkeypatch.setattr(Group, "pass_on", pass_on)
    found = context.ring_attention(q.requires_grad_(), k[:, :34], v[:, :34], Group(3), [34, 33, 34])
    found.backward(grad)
    gradients = [q.grad, *torch.cat(sent, dim=2)]
    assert relative_error(found.double(), expected) < tolerance
    for gradient, leaf in zip(gradients, exact, strict=True):
        assert relative_error(gradient.double(), leaf.grad.transpose(1, 2)) < tolerance
