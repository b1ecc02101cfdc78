"""Report the versions, the devices, and the kernels that will run here."""

import os
import platform
import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from videodit.cli.arguments import add_accelerator
from videodit.core.imports import extras, install_hint
from videodit.core.version import __version__

EXAMPLES = """\
  videodit doctor
  srun --gpus=1 videodit doctor
"""

_LIBRARIES = ("torch", "diffusers", "transformers", "lightning", "hydra-core", "av", "triton")
_FOR_DEVELOPERS = ("test", "test-ci", "lint")
_RACED_TOKENS, _HEAD_DIM = 4096, 128


def add_arguments(parser: ArgumentParser) -> None:
    add_accelerator(parser)


def run(options: Namespace) -> None:
    from videodit.core.console import print_rows
    from videodit.core.device import Compute
    from videodit.models import attention
    from videodit.quant import FP8, NVFP4QAT, AttentionQAT

    own = [("videodit", __version__), ("python", f"{platform.python_version()}, in {sys.prefix}")]
    print_rows("Versions", own + [(name, _version(name) or "not installed") for name in _LIBRARIES])
    compute = Compute.resolve(options.accelerator, "auto")
    print_rows("Devices", _devices())
    # Each kernel is chosen and tried as a run would do it.
    kernels: list[tuple[str, str]] = [
        ("attention", attention.choose("auto", compute, _RACED_TOKENS, _HEAD_DIM))
    ]
    for recipe in (NVFP4QAT(), AttentionQAT(), FP8()):
        kernels.append((recipe.label, recipe.describe(compute.device)))
    print_rows(f"Kernels, in {compute.dtype_name} on {compute.device_name}", kernels)
    rows = []
    for extra, requirements in extras().items():
        if extra not in _FOR_DEVELOPERS:
            found = {
                name: _version(name) for name in (re.split(r"[^\w.-]", r)[0] for r in requirements)
            }
            listed = ", ".join(f"{name} {number}" for name, number in found.items())
            rows.append(
                (extra, listed if all(found.values()) else f"missing: {install_hint(extra)}")
            )
    print_rows("Extras", rows)


def _devices() -> Iterator[tuple[str, str]]:
    import torch
    import torch.distributed as dist

    from videodit.core.device import has_bf16
    from videodit.files.cache import cache_dir

    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    bf16 = "with" if has_bf16(torch.device("cpu")) else "without"
    vectors = torch.backends.cpu.get_cpu_capability()
    yield "cpu", f"{os.cpu_count()} cores, {vectors}, {bf16} bf16 instructions, {memory:.0f} GiB"
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield f"cuda:{number}", f"{gpu.name}, {size}, compute capability {gpu.major}.{gpu.minor}"
    if not torch.cuda.is_available():
        built = f"torch is built for CUDA {torch.version.cuda}, and sees no GPU"
        yield "cuda", f"none: {built if torch.version.cuda else 'this is a CPU build of torch'}"
    backends = {"nccl": dist.is_nccl_available(), "gloo": dist.is_gloo_available()}
    yield "ranks", ", ".join(name for name, is_there in backends.items() if is_there)
    yield "slurm", shutil.which("sbatch") or "no sbatch"
    cache = cache_dir("")
    yield "cache", f"{cache}, with {shutil.disk_usage(cache).free / 2**30:,.0f} GiB free"


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
