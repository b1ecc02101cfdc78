"""Where a packed export keeps each expert, and opening that file.

`export.packed` writes these files. `quant.storage` says what is in them, and decodes it.
"""

from torch import Tensor

from videodit.core.chunks import Lazy, lazily
from videodit.models.family import Family, file_for
from videodit.quant.storage import Layout
from videodit.runs.chunk_files import open_chunks, open_folder
from videodit.runs.store import Store

DEFAULT_STEM = "model"


def packed_file(layout: Layout, family: Family, expert: str, stem: str = DEFAULT_STEM) -> str:
    """Return the path of an expert's file within an export. `stem` names a ComfyUI file."""
    if layout == "modelopt":
        return f"{expert}/{DEFAULT_STEM}.safetensors"
    return file_for(stem, family, expert)


def open_packed(
    folder: Store, layout: Layout, family: Family, expert: str, stem: str = DEFAULT_STEM
) -> Lazy[Tensor]:
    """Return an expert's stored tensors, still encoded, under diffusers' names."""
    if layout == "modelopt":  # one file, or the shards of a pipeline
        return lazily(open_folder(folder / expert))
    stored = lazily(open_chunks(folder, packed_file(layout, family, expert, stem)))
    # A ComfyUI file has the makers' own names, and may hold other models too.
    modules = {name for name, _ in family.build(expert).named_modules()}
    renamed = {family.adapted_name(key): read for key, read in stored.items()}
    return {key: read for key, read in renamed.items() if key.rpartition(".")[0] in modules}
