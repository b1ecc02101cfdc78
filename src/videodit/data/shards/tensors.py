"""Tensors inside shards. Nothing is unpickled but plain tensors."""

import io
import json
import math
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import torch
from safetensors.torch import save
from torch import Tensor

from videodit.core.errors import Unusable
from videodit.core.limits import MAX_TENSOR_BYTES, MAX_TEXT_BYTES, in_mib
from videodit.data.files import window
from videodit.data.shards.index import Member

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def check_tensor_size(size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise Unusable(
            f"its tensor is {in_mib(size)}, over the limit of {in_mib(MAX_TENSOR_BYTES)}"
        )


def read_raw(file: BinaryIO, offset: int, dtype: str, shape: Sequence[int]) -> Tensor:
    """Straight from the file into the tensor, with no copy in between."""
    check_tensor_size(math.prod(shape) * DTYPES[dtype].itemsize)
    tensor = torch.empty(tuple(shape), dtype=DTYPES[dtype])
    if tensor.numel():
        target = tensor.view(-1).view(torch.uint8).numpy()
        if window(file, offset, tensor.nbytes).readinto(target) != tensor.nbytes:  # type: ignore[attr-defined]
            raise Unusable("its tensor is cut short")
    return tensor


def read_tensors(file: BinaryIO, member: Member) -> dict[str, Tensor]:
    """A safetensors member. The library takes only whole files or bytes, which costs two copies."""
    member.check(file)
    file.seek(member.offset)
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, MAX_TEXT_BYTES)))
        header.pop("__metadata__", None)
        start = member.offset + 8 + length
        return {
            name: read_raw(file, start + spec["data_offsets"][0], spec["dtype"], spec["shape"])
            for name, spec in header.items()
        }
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
        raise Unusable("its safetensors header is damaged") from None


def dump_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Lossless: a tensor is stored in bf16 only if that changes no value."""
    narrow = {name: t.bfloat16() if (t.bfloat16() == t).all() else t for name, t in tensors.items()}
    return save({name: tensor.cpu().contiguous() for name, tensor in narrow.items()})


def load_pickled_tensor(file: BinaryIO, member: Member) -> Tensor:
    """What `torch.save` wrote, if that is one floating-point tensor."""
    check_tensor_size(member.size)
    data = io.BytesIO(member.read(file))
    try:
        if zipfile.is_zipfile(data):
            check_tensor_size(sum(part.file_size for part in zipfile.ZipFile(data).infolist()))
        data.seek(0)
        with warnings.catch_warnings(action="ignore"):
            tensor = torch.load(data, map_location="cpu", weights_only=True)
    except Unusable:
        raise
    except Exception:  # whatever a damaged or forbidden pickle makes torch raise
        tensor = None
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.is_sparse:
        raise Unusable("it holds a pickle that is not a plain floating-point tensor")
    check_tensor_size(tensor.nbytes)  # a view can be far larger than its storage
    return tensor.detach()
