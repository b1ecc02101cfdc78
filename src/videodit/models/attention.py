"""The one attention call of every family, and the choice of its kernel."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from videodit.core.device import Compute
from videodit.core.errors import UserError, first_line
from videodit.models.sparse.tiles import Tiling
from videodit.models.sparse.vsa import sparse_attention
from videodit.parallel.context import TokenSplit
from videodit.quant.attention import FP4Attention, key_mask

FLASH3 = "flash3"
_OF_SDPA = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_MOST_TIMED_TOKENS, _TIMED_HEADS = 16384, 8
_flash3: Callable[..., Any] | None = None
"""FlashAttention 3's function while it is the backend in use, and None otherwise."""


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    split: TokenSplit | None = None,
    core: FP4Attention | None = None,
    tiling: Tiling | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Return scaled dot-product attention. q, k, v and the result: [B, tokens, heads, head width].

    Args:
        mask: As SDPA takes it. With `split` or `core` it must be a key padding mask: bool
            [B, 1, 1, keys], false for padding, and over the keys of all ranks.
        split: Under context parallelism, which of the tokens q, k and v hold on this rank.
        core: The `core` attribute of the calling module, which a precision sets if it quantizes
            that module's attention.
        tiling: Makes it sparse. It is what the model's `Tiler` gave for this forward pass.
        gate: Shaped as q. With a `tiling`, it weighs the coarse branch.
    """
    q, k, keep = q.to(v.dtype), k.to(v.dtype), None  # under CUDA's autocast, any norm returns fp32
    if mask is not None and (split is not None or core is not None):
        # Checked even while `core` is off, so that a run does not fail only once it quantizes.
        keep = key_mask(mask, len(k), k.shape[1] if split is None else split.length)
    local: Callable[..., Tensor] = partial(_local, mask=mask, core=core)
    more = () if gate is None else (gate.to(v.dtype),)
    if tiling is not None:
        assert mask is None, "sparse attention takes no mask"
        local = partial(sparse_attention, tiling=tiling, dense=local)
    return local(q, k, v, *more) if split is None else split.attend(q, k, v, local, keep, *more)


def _local(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, core: FP4Attention | None
) -> Tensor:
    if core is None or not core.enabled:
        return attend(q, k, v, mask)
    return core(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Run dense attention on the backend in use. Each tensor is [B, tokens, heads, head width]."""
    if _flash3 is not None and mask is None:
        strict = torch.are_deterministic_algorithms_enabled()
        out = _flash3(q.to(v.dtype), k.to(v.dtype), v, deterministic=strict)
        return out[0] if isinstance(out, tuple) else out  # earlier versions add the log-sum-exp
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2)


@contextmanager
def using(backend: str, device: torch.device, alone: bool = False) -> Iterator[None]:
    """Run the device's attention on this backend inside the context.

    Unless it is `alone`, the others serve what it cannot, such as a VAE's very wide heads.
    """
    global _flash3
    before = _flash3
    _torchs_order(device.type)
    with ExitStack() as stack:
        if backend == FLASH3:
            from flash_attn_interface import flash_attn_func

            _flash3 = flash_attn_func
        else:
            _flash3 = None
            alone |= backend == "math"  # it serves everything, and the CPU ignores priorities
            order = sorted(_OF_SDPA, key=lambda name: name != backend)[: 1 if alone else None]
            stack.enter_context(sdpa_kernel([_OF_SDPA[name] for name in order], set_priority=True))
        try:
            yield
        finally:
            _flash3 = before


def as_torch_has_it(device: torch.device) -> AbstractContextManager[Any]:
    """Restore torch's own order of backends, for code such as a benchmark's baseline."""
    return sdpa_kernel(_torchs_order(device.type), set_priority=True)


@cache
def _torchs_order(device_type: str) -> list[SDPBackend]:
    """Have torch settle its own order of backends, and return it.

    On Hopper and Blackwell, a process's first call puts cuDNN first, over any order set before it.
    """
    x = torch.zeros(1, 1, 8, 64, dtype=torch.bfloat16, device=device_type)
    F.scaled_dot_product_attention(x, x, x)
    order = map(SDPBackend, torch._C._get_sdp_priority_order())
    return [backend for backend in order if backend in _OF_SDPA.values()]


def choose(choice: str, compute: Compute, tokens: int, head_dim: int) -> str:
    """Resolve `trainer.attention` to the name of a backend that has been tried on this device."""
    shape = (1, min(tokens, _MOST_TIMED_TOKENS), _TIMED_HEADS, head_dim)
    if choice != "auto":
        if reason := _fault(choice, compute, head_dim):
            raise UserError(f"trainer.attention={choice} cannot run here ({reason}): use auto")
        return choice
    working = [name for name in candidates(compute) if not _fault(name, compute, head_dim)]
    # Two timings can come out in either order, and two backends round differently.
    if len(working) < 2 or torch.are_deterministic_algorithms_enabled():
        return next(iter(working), "math")
    return min(working, key=lambda name: _seconds(name, compute, shape))


def candidates(compute: Compute) -> list[str]:
    """Return the names of the backends that may work on this device."""
    if compute.device.type != "cuda":
        return ["flash"]
    names = ["flash", "cudnn", "efficient"]
    if find_spec("flash_attn_interface"):
        names.append(FLASH3)
    return names


def _results(backend: str, inputs: Tensor) -> list[Tensor]:
    upstream, *operands = inputs
    operands = [x.detach().requires_grad_() for x in operands]
    with using(backend, inputs.device, alone=True), torch.enable_grad():
        out = attend(operands[0], operands[1], operands[2])
        return [out, *torch.autograd.grad(out, operands, upstream)]


def _random(compute: Compute, shape: tuple[int, ...]) -> Tensor:
    values = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    return values.to(compute.device, compute.dtype)


def _fault(backend: str, compute: Compute, head_dim: int) -> str | None:
    """Return why a backend cannot be used, or None if it runs and agrees with `math`."""
    inputs = _random(compute, (1, 150, 2, head_dim))
    try:
        with warnings.catch_warnings(action="ignore"):  # SDPA warns of each one that it passes over
            found = _results(backend, inputs)
    except Exception as error:  # drivers and missing packages fail in many ways
        return first_line(error)
    for ours, expected in zip(found, _results("math", inputs.float()), strict=True):
        if not (ours.float() - expected).norm() <= 0.03 * expected.norm():
            return "its results are wrong"
    return None


@cache
def _seconds(backend: str, compute: Compute, shape: tuple[int, ...]) -> float:
    inputs, times = _random(compute, shape), []
    for _ in range(5):
        compute.synchronize()
        started = time.perf_counter()
        _results(backend, inputs)
        compute.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
