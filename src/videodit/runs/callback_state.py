"""Callbacks' state as one safetensors file: its tensors, and its structure as JSON in one more.

Lightning would pickle it, and opening a checkpoint could then run any code.
"""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from videodit.files.tensor_files import tensors_from_bytes, tensors_to_bytes

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def dumps(state: Mapping[str, Any]) -> bytes:
    """Encode nested containers of plain values, tensors and arrays. Others raise TypeError."""
    tensors: dict[str, Tensor] = {}

    def store(tensor: Tensor) -> str:
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        tensors[name := str(len(tensors))] = copy
        return name

    def encode(value: Any) -> Any:
        """Return a plain value as it is, and any other as a list that begins with its kind."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            return ["tensor", store(value), value.is_cpu]
        if isinstance(value, np.ndarray | np.generic):
            return ["numpy", store(torch.from_numpy(np.array(value))), kind is np.ndarray]
        if kind is bytes:
            return ["bytes", value.hex()]
        if isinstance(value, Path):
            return ["path", str(value)]
        if kind is deque:
            return ["deque", [encode(item) for item in value], value.maxlen]
        if kind in _SEQUENCES.values():
            return [kind.__name__, [encode(item) for item in value]]
        if isinstance(value, dict):
            name = kind.__name__ if kind in _MAPPINGS.values() else "dict"
            return [name, [[encode(key), encode(item)] for key, item in value.items()]]
        raise TypeError(f"a {kind.__name__} cannot be saved without pickle")

    structure = json.dumps(encode(dict(state)))
    tensors["structure"] = torch.frombuffer(bytearray(structure.encode()), dtype=torch.uint8)
    return tensors_to_bytes(tensors)


def loads(data: bytes, device: torch.device) -> dict[str, Any]:
    """Decode what `dumps` wrote. Tensors that were on a GPU go to `device`."""
    tensors = tensors_from_bytes(data, "the checkpoint's callbacks.safetensors")

    def decode(value: Any) -> Any:
        match value:
            case ["tensor", name, was_on_cpu]:
                return tensors[name] if was_on_cpu else tensors[name].to(device)
            case ["numpy", name, is_array]:
                return tensors[name].numpy() if is_array else tensors[name].numpy()[()]
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["path", text]:
                return Path(text)
            case ["deque", items, maxlen]:
                return deque(map(decode, items), maxlen)
            case [kind, items] if kind in _SEQUENCES:
                return _SEQUENCES[kind](map(decode, items))
            case [kind, pairs]:
                return _MAPPINGS[kind]({decode(key): decode(item) for key, item in pairs})
        return value

    return decode(json.loads(tensors["structure"].numpy().tobytes()))
