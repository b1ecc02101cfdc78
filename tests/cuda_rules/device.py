"""`device="cuda"` on the CPU, under CUDA's rules. `device.cpp` must be loaded before torch is.

It has CUDA's autocast, refuses what CUDA refuses, and counts what would be slow there. It has no
real kernel, stream, pinned memory or NCCL, so it is never a run on a GPU.
"""

import ctypes
import os
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.attention import SDPBackend

from tests.support import flashinfer

EVENTS = Counter()
"""By kind and detail: `wait` by source line, `attention` by backend and dtype, and so on."""
_KERNELS = torch.library.Library("aten", "IMPL")
_GENERIC = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_UNSERVED = ("is_pinned", "_pin_memory", "set_data", "_has_compatible_shallow_copy_type")
_OURS = ctypes.CDLL(None)
_OURS.count_launches.restype = ctypes.c_int64


def install():
    _OURS.set_listener(_note)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        space, _, op = name.partition("::")
        if space in ("aten", "c10d") and op not in _UNSERVED:  # noqa: SIM102
            if any(has_kernel(name, key) for key in _GENERIC):
                _OURS.serve_operator(space.encode(), op.encode())
    _serve_what_only_cuda_has()
    _replace_torch_cuda()
    _run_layers_in_groups()
    become(gpus=1, capability=(9, 0))
    F.scaled_dot_product_attention = partial(_sdpa, F.scaled_dot_product_attention, [])
    dist.init_process_group = partial(_init_process_group, dist.init_process_group)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no CUDA timer in this build
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: _resize(resize, storage, size)


def become(gpus, capability, memory=80 * 2**30):
    """Be a machine with this many GPUs. Blackwell's has flashinfer."""
    major, minor = capability
    card = {"name": "no GPU", "uuid": os.getpid(), "total_memory": memory}
    properties = SimpleNamespace(**card, major=major, minor=minor)
    torch.cuda.mem_get_info = lambda device=None: (memory, memory)
    torch.cuda.device_count = lambda: gpus
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.cuda.get_device_properties = lambda device=None: properties
    if major >= 10:
        kernels = {name: partial(_flashinfer, name) for name in ("nvfp4_quantize", "mm_fp4")}
        _provide("flashinfer", SfLayout=flashinfer.SfLayout, **kernels)


def provide_flash3():
    def flash_attn_func(q, k, v, deterministic):
        assert q.dtype != torch.float32, "FlashAttention only supports fp16, bf16, and fp8_e4m3"
        EVENTS["attention", f"flash3 {q.dtype}"] += 1
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return torch._C._nn.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    _provide("flash_attn_interface", flash_attn_func=flash_attn_func)


def events():
    return EVENTS + Counter({("launch", "any"): _OURS.count_launches()})


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p)
def _note(kind, op, dtype):
    detail = f"{op.decode()} {dtype.decode()}"
    if kind in (b"wait", b"other GPU"):
        frame = sys._getframe().f_back
        while frame and "/src/videodit/" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame is None and op == b"copy_":
            return  # gloo's own thread, which NCCL would not need
        if frame:
            detail += f" at {frame.f_code.co_filename.rpartition('/src/')[2]}:{frame.f_lineno}"
    EVENTS[kind.decode(), detail] += 1


def _provide(name, **members):
    sys.modules[name] = SimpleNamespace(__spec__=torch.__spec__, **members)


@contextmanager
def _uncounted():
    before = EVENTS.copy()
    yield
    EVENTS.clear()
    EVENTS.update(before)


def _flashinfer(name, *arguments, **options):
    EVENTS["flashinfer", name] += 1
    with _uncounted():
        on_host = (x.cpu() if torch.is_tensor(x) else x for x in arguments)
        result = getattr(flashinfer, name)(*on_host, **options)
        return tuple(x.cuda() for x in result) if isinstance(result, tuple) else result.cuda()


def _sdpa(real, earlier_calls, *arguments, **options):
    """Note the operands as they are before autocast, and the backend that would be tried first.

    On Hopper and Blackwell, a process's first call puts cuDNN first, whatever the order was.
    """
    operands = [*arguments[:3], *(options[n] for n in ("query", "key", "value") if n in options)]
    if operands[0].is_cuda:
        order = torch._C._get_sdp_priority_order()
        if not earlier_calls:
            earlier_calls.append(True)
            order.sort(key=lambda number: number != int(SDPBackend.CUDNN_ATTENTION))
            torch._C._set_sdp_priority_order(order)
        dtypes = " ".join(sorted({str(x.dtype) for x in operands}))
        EVENTS["attention", f"{SDPBackend(order[0]).name} {dtypes}"] += 1
    return real(*arguments, **options)


def _serve_what_only_cuda_has():
    aten = torch.ops.aten

    def attend(backend, q, k, v):
        assert backend != "FLASH" or q.dtype != torch.float32, "FlashAttention takes no fp32"
        EVENTS["attention", f"{backend}_ATTENTION {q.dtype}"] += 1
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)

    def gradients(upstream, q, k, v, out, log_sum):
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(upstream, q, k, v, out, log_sum[..., : q.shape[2]], 0.0, False)

    flash, efficient = (f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient"))
    kernels = {
        "mm.dtype": lambda a, b, dtype: (a.float() @ b.float()).to(dtype),
        "record_stream": lambda *_: None,
        flash: lambda *a: (*attend("FLASH", *a[:3]), None, None, 0, 0, None, None, None),
        efficient: lambda *a: (*attend("EFFICIENT", *a[:3]), None, None),
        f"{flash}_backward": lambda *a: gradients(*a[:6]),
        f"{efficient}_backward": lambda *a: (*gradients(*a[:4], *a[5:7]), None),
    }
    for name, kernel in kernels.items():
        _KERNELS.impl(name, kernel, "CUDA")


class _Queue(nullcontext):
    """A stream or an event. All work is done by the time an operator returns."""

    def __init__(self, *arguments, **options):
        super().__init__(self)

    def __getattr__(self, name):
        return _Queue


def _replace_torch_cuda():
    def set_device(device):
        _OURS.set_device(device if isinstance(device, int) else torch.device(device).index or 0)

    constants = dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True)
    constants |= dict.fromkeys(["max_memory_allocated", "memory_allocated", "memory_reserved"], 0)
    constants |= dict.fromkeys(["_lazy_init", "init", "empty_cache", "reset_peak_memory_stats"])
    constants |= dict.fromkeys(["manual_seed", "manual_seed_all"])
    constants |= {"get_device_name": "no GPU", "is_current_stream_capturing": False}
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    for name in ("Stream", "Event", "stream", "current_stream", "device", "device_of"):
        setattr(torch.cuda, name, type(name, (_Queue,), {}))  # dynamo tells them apart
    torch.cuda.current_device = lambda: _OURS.current_device()  # dynamo hashes it
    torch.cuda.set_device = set_device
    torch.accelerator.empty_host_cache = lambda: None
    torch.cuda.synchronize = lambda *_: _note(b"wait", b"synchronize", b"")
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)


def _run_layers_in_groups():
    """Take the path of the Triton kernel, with the reference's arithmetic."""
    from videodit.quant.kernels import select

    kernel, fused = select.Kernel(), select._fused
    kernel.runs_groups = True
    select._fused = lambda device: kernel if device.type == "cuda" else fused(device)


def _resize(real, storage, size):
    """Resize a storage, which is how FSDP frees gathered weights."""
    if storage.device.type != "cuda":
        return real(storage, size)
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    torch.ops.cuda_rules.resize_storage(whole, size)
    return storage


def _init_process_group(real, backend, *arguments, **options):
    """Let gloo carry the bytes, and refuse the host's tensors as NCCL does."""

    def on_gpu_alone(collective, tensor, *arguments, **options):
        assert tensor.is_cuda, "No backend type associated with device type cpu"
        return collective(tensor, *arguments, **options)

    real("gloo", *arguments, **options)
    if backend == "nccl":
        for name in ("all_reduce", "all_to_all_single", "broadcast"):
            setattr(dist, name, partial(on_gpu_alone, getattr(dist, name)))
