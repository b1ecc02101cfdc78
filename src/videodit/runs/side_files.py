"""The two files that go with an expert's calibrated weights: its low-rank branch and its folds.

The weights are wrong without their branch, so the names of both files say that there is another.
The folds only serve to fit a LoRA of the dense model to them. The record has an id of each.
"""

from collections.abc import Collection, Mapping

from torch import Tensor

from videodit.core.chunks import join
from videodit.core.errors import Damaged
from videodit.files.checksums import digest_of
from videodit.files.store import Store
from videodit.files.tensor_files import checksum, open_chunks, read_header
from videodit.models.family import Family, file_for

DEFAULT_STEM = "model"
ID = "videodit_id"
"""The key of a side file's id in its metadata."""
NEEDS_BRANCH, IS_BRANCH = "-needs-branch-lora", "-branch-lora-"
"""What follows the stem in the name of the packed file, and in that of its branch."""
WITHOUT_BRANCH = (
    "it is the low-rank branch of the packed weights beside it, which are wrong without it. Put "
    "back the file that was exported with them, under this name"
)
WITHOUT_FOLDS = (
    "put back the file that was exported with the model, or delete it if you use no LoRA"
)


def packed_stem(stem: str, has_branch: bool) -> str:
    return stem.removesuffix(NEEDS_BRANCH) + NEEDS_BRANCH if has_branch else stem


def branch_file(layout: str, family: Family, expert: str, stem: str = DEFAULT_STEM) -> str:
    how = "use-bypass-loader" if layout == "comfyui" else "keep-unmerged"
    return file_for(stem.removesuffix(NEEDS_BRANCH) + IS_BRANCH + how, family, expert)


def folds_file(family: Family, expert: str, stem: str = DEFAULT_STEM) -> str:
    """Name a safetensors file with another ending, so that no program offers it as a model."""
    name = file_for(stem.removesuffix(NEEDS_BRANCH), family, expert)
    return f"{name.removesuffix('.safetensors')}.folds"


def id_of(tensors: Mapping[str, Tensor]) -> str:
    """Return a digest of the tensors' names and values, which is empty if there are none."""
    return digest_of(sorted((name, checksum(t)) for name, t in tensors.items())) if tensors else ""


def check_side_file(folder: Store, name: str, ids: Collection[str], fix: str) -> None:
    """Raise `Damaged` unless the file is whole and has one of the ids. It reads only the header."""
    try:
        header = read_header(folder, name)
    except Damaged:
        raise Damaged.file(folder / name, fix) from None
    if header.metadata.get(ID) not in (*ids, None):
        raise Damaged(f"{folder / name} is of another calibration or expert: {fix}")
    if not (header.checksum and ID in header.metadata):  # another program has saved it again
        raise Damaged.file(folder / name, fix)


def read_side_file(folder: Store, name: str, wanted: str, fix: str) -> dict[str, Tensor]:
    check_side_file(folder, name, [wanted], fix)
    return dict(join(open_chunks(folder, name)))
