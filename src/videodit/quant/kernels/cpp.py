"""Compiling a C++ kernel on first use, so that installing needs no compiler."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from videodit.files.atomic import atomic
from videodit.files.cache import cache_dir, cached_file

_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-shared", "-fPIC"]
_NATIVE = ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []


def compiled_library(file: str) -> tuple[ctypes.CDLL, str]:
    """Return the library of a source file in this folder, and its description for the banner."""
    source = Path(__file__).with_name(file)
    try:
        return _build(source, [*_NATIVE, "-fopenmp"]), "fused C++"
    except (subprocess.CalledProcessError, OSError):  # Apple's clang has no OpenMP
        return _build(source, _NATIVE), "fused C++ on one thread (no OpenMP)"


def _build(source: Path, flags: list[str]) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(f"no C++ compiler `{compiler[0]}` (install g++, or set CXX)")
    command = [*compiler, *_FLAGS, *flags]
    # The predefined macros name the compiler and this processor's features, so the unlike nodes of
    # a cluster can share one cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    key = hashlib.sha256(" ".join(command).encode() + macros + source.read_bytes()).hexdigest()
    library = cache_dir("kernels") / f"{source.stem.removesuffix('_cpu')}-{key[:16]}.so"

    def compile_to(path: Path) -> None:
        with atomic(path) as scratch:
            _run([*command, str(source), "-o", str(scratch)])

    return ctypes.CDLL(str(cached_file(library, compile_to)))


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True).stdout
