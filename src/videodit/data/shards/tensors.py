"""Reading and writing the tensors inside shards. Nothing is unpickled but plain tensors."""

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
from videodit.data.shards.index import Member
from videodit.files.checksums import checksum_of
from videodit.files.read import window
from videodit.files.tensor_files import bytes_of

DTYPES = {
    "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16,
    "BOOL": torch.bool, "I64": torch.int64,
}  # fmt: skip


def check_tensor_size(size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise Unusable(
            f"its tensor is {in_mib(size)}, over the limit of {in_mib(MAX_TENSOR_BYTES)}"
        )


def read_raw(file: BinaryIO, offset: int, dtype: str, shape: Sequence[int]) -> Tensor:
    """Read a tensor's bytes straight from the file, with no copy in between."""
    check_tensor_size(math.prod(shape) * DTYPES[dtype].itemsize)
    tensor = torch.empty(tuple(shape), dtype=DTYPES[dtype])
    if tensor.numel():
        target = tensor.view(-1).view(torch.uint8).numpy()
        if window(file, offset, tensor.nbytes).readinto(target) != tensor.nbytes:  # type: ignore[attr-defined]
            raise Unusable("its tensor is cut short")
    return tensor


def read_tensors(file: BinaryIO, member: Member, checksum: str | None = None) -> dict[str, Tensor]:
    """Read a safetensors member directly, since the library would copy its bytes twice.

    Raise `Unusable` if its bytes do not have the `checksum`.
    """
    member.check(file)
    file.seek(member.offset)
    head = file.read(8)
    head += file.read(min(int.from_bytes(head, "little"), MAX_TEXT_BYTES))
    try:
        header = json.loads(head[8:])
        header.pop("__metadata__", None)
        start = member.offset + len(head)
        tensors = {
            name: read_raw(file, start + spec["data_offsets"][0], spec["dtype"], spec["shape"])
            for name, spec in header.items()  # in the order of their bytes
        }
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):
        raise Unusable("its safetensors header is damaged") from None
    if checksum and checksum != checksum_of(head, *map(bytes_of, tensors.values())):
        raise Unusable("its tensors differ from their checksum")
    return tensors


def dump_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Serialise a sample's tensors. A run knows its data by these bytes, so they cannot change."""
    return save(narrowed(tensors))


def narrowed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors for storing: on the CPU, and in bf16 if that changes none of the values."""
    return {name: _narrowed(tensor).cpu().contiguous() for name, tensor in tensors.items()}


def _narrowed(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():  # a mask, or ids, which bf16 would round from 257 up
        return tensor if tensor.dtype == torch.bool else tensor.long()
    return tensor.bfloat16() if (tensor.bfloat16() == tensor).all() else tensor


def load_pickled_tensor(file: BinaryIO, member: Member) -> Tensor:
    """Load a member that `torch.save` wrote. Raise `Unusable` unless it is one float tensor."""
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
