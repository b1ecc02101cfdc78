"""Reading and writing the tensors inside shards. Nothing is unpickled but plain tensors."""

import io
import warnings
import zipfile
from collections.abc import Mapping
from typing import BinaryIO

import torch
from safetensors.torch import save
from torch import Tensor

from videodit.core.batch import Conditions, Latents
from videodit.core.errors import Damaged, Unusable
from videodit.core.limits import MAX_TENSOR_BYTES, in_mib
from videodit.data.shards.index import Member
from videodit.files.checksums import checksum_of
from videodit.files.read import window
from videodit.files.tensor_files import tensors_from_bytes

ENCODE_AGAIN = "run the same `videodit encode` again, which repairs it"
_CONDITION = "condition."


def read_bytes(file: BinaryIO, member: Member) -> memoryview:
    """Read a member into memory that its tensors can then use, with no copy in between."""
    _check_size(member.size)
    member.check(file)
    data = torch.empty(member.size, dtype=torch.uint8).numpy().data
    if window(file, member.offset, member.size).readinto(data) != member.size:  # type: ignore[attr-defined]
        raise Unusable("its tensor is cut short")
    return data


def read_tensors(file: BinaryIO, member: Member, checksum: str | None = None) -> dict[str, Tensor]:
    """Read a safetensors member, or raise `Unusable` if its bytes do not have the `checksum`."""
    data = read_bytes(file, member)
    try:
        tensors = tensors_from_bytes(data, "its member")
    except Damaged:
        raise Unusable("its safetensors header is damaged") from None
    if checksum and checksum != checksum_of(data):
        raise Unusable("its tensors differ from their checksum")
    return tensors


def dump_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Serialise a sample's tensors.

    A run knows its data by these bytes, so they stay the library's, without our own header.
    """
    return save(narrowed(tensors))


def narrowed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return tensors for storing: on the CPU, and in bf16 if that changes none of the values."""
    stored = {}
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():  # a mask, or ids, which bf16 would round from 257 up
            tensor = tensor if tensor.dtype == torch.bool else tensor.long()
        elif (tensor.bfloat16() == tensor).all():
            tensor = tensor.bfloat16()
        stored[name] = tensor.cpu().contiguous()
    return stored


def load_pickled_tensor(file: BinaryIO, member: Member) -> Tensor:
    """Load a member that `torch.save` wrote. Raise `Unusable` unless it is one float tensor."""
    _check_size(member.size)
    data = io.BytesIO(member.read(file))
    try:
        if zipfile.is_zipfile(data):
            _check_size(sum(part.file_size for part in zipfile.ZipFile(data).infolist()))
        data.seek(0)
        with warnings.catch_warnings(action="ignore"):
            tensor = torch.load(data, map_location="cpu", weights_only=True)
    except Unusable:
        raise
    except Exception:  # whatever a damaged or forbidden pickle makes torch raise
        tensor = None
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.is_sparse:
        raise Unusable("it holds a pickle that is not a plain floating-point tensor")
    _check_size(tensor.nbytes)  # a view can be far larger than its storage
    return tensor.detach()


def join_stored(latents: Latents, conditions: Conditions) -> dict[str, Tensor]:
    """Merge latents and a task's conditions, which come from the same pixels, into one file."""
    return latents | {_CONDITION + name: tensor for name, tensor in conditions.items()}


def split_stored(stored: dict[str, Tensor]) -> tuple[Latents, Conditions]:
    """Undo `join_stored`."""
    latents = {name: x for name, x in stored.items() if not name.startswith(_CONDITION)}
    return latents, {n.removeprefix(_CONDITION): x for n, x in stored.items() if n not in latents}


def _check_size(size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise Unusable(
            f"its tensor is {in_mib(size)}, over the limit of {in_mib(MAX_TENSOR_BYTES)}"
        )
