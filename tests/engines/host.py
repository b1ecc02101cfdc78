"""What the two engines' hosts share. A host is a process that has imported its engine on a CPU.

It reads jobs as lines of JSON, runs each in a fork, and saves what the transformers were given and
what they returned. Only the kernels are stand-ins: a packed layer multiplies by its decoded weight.
"""

import builtins
import dis
import json
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch
from torch.utils._pytree import tree_map_only

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class _StubClass(type):
    def __getattr__(cls, name):
        return _stub(name)

    def __getitem__(cls, key):
        return cls


class _Stub(metaclass=_StubClass):
    """Something that can be subclassed, called, used as a decorator or written in an annotation."""

    def __init__(self, *args, **kwargs):
        pass

    def __call__(self, *args, **kwargs):
        return args[0] if args and callable(args[0]) else MagicMock()

    def __getattr__(self, name):
        return _stub(name)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}


def _stub(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _StubClass(name, (_Stub,), {})


def open_engine(folder, engine):
    """Make an engine importable. It gets a stub for each missing package that it requires."""
    root = Path(sys.prefix, "engines")
    sys.path += [str(root / "common"), str(root / folder)]
    real = builtins.__import__

    def importing(name, scope=None, locals=None, fromlist=(), level=0):
        try:
            return real(name, scope, locals, fromlist, level)
        except ModuleNotFoundError:
            frame, importer = sys._getframe(1), (scope or {}).get("__name__", "")
            if level or name.startswith(engine) or not importer.startswith(engine):
                raise
            handlers = dis.Bytecode(frame.f_code).exception_entries
            is_optional = any(each.start <= frame.f_lasti < each.end for each in handlers)
            if is_optional and not name.startswith(("cache_dit", "torchvision")):
                raise
        module = ModuleType(name)
        module.__getattr__ = _stub
        return module

    builtins.__import__ = importing


def decoded(layer):
    """Return a layer's weight from the tensors that the engine has loaded into it."""
    widths = torch.tensor(layer.logical_widths)
    scale = layer.weight_scale.float()
    if layer.weight.dtype != torch.uint8:
        by_row = (
            scale.flatten() if scale.numel() == widths.sum() else scale.repeat_interleave(widths)
        )
        return layer.weight.float() * by_row[:, None]
    codes = torch.stack([layer.weight & 15, layer.weight >> 4], dim=2).flatten(1)
    # A fused layer runs under one global scale.
    return E2M1[codes.long()] * scale.repeat_interleave(16, dim=1) * layer.weight_scale_2.max()


def stand_in_for_kernels(method):
    def apply(self, layer, x, bias=None):
        is_weight_only = getattr(self, "akey", True) is None
        if not is_weight_only and (scale := getattr(layer, "input_scale", None)) is not None:
            assert (scale > 0).all() and scale.isfinite().all(), "an input scale was not loaded"
        return torch.nn.functional.linear(x, decoded(layer).to(x.dtype), bias)

    method.apply, method.process_weights_after_loading = apply, lambda self, layer: None


def record(experts):
    """Return the list to which each of the transformers' calls is added."""
    calls = []

    def first(x):
        return x[0] if isinstance(x, list | tuple) and x else x

    def in_fp32(_, args, kwargs):
        cast = lambda x: x.float() if x.is_floating_point() else x  # noqa: E731
        return args, tree_map_only(torch.Tensor, cast, kwargs)

    for name, model in experts.items():

        def note(_, args, kwargs, result, name=name):
            given = {k: first(v) for k, v in kwargs.items() if torch.is_tensor(first(v))}
            result = getattr(result, "sample", result)
            calls.append({k: v.clone() for k, v in given.items()})
            calls[-1] |= {"expert": name, "result": first(result).clone()}

        if model is not None:
            model.register_forward_pre_hook(in_fp32, with_kwargs=True)
            model.register_forward_hook(note, with_kwargs=True)
    return calls


def serve(run):
    """Answer each job with a line. `run` takes its commands, and returns the calls."""
    answers = os.fdopen(int(sys.argv[1]), "w", buffering=1)
    for line in sys.stdin:
        job = json.loads(line)
        if child := os.fork():
            print(os.waitpid(child, 0)[1], file=answers)
            continue
        try:
            os.chdir(job["folder"])
            with Path("engine.log").open("w") as log:
                os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
            with torch.no_grad():
                torch.save(run(*job["commands"]), "calls.pt")
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)
