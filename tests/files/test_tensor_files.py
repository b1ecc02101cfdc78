from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.damage import overwrite
from videodit.core.errors import Damaged
from videodit.files.store import Store
from videodit.files.tensor_files import (
    DTYPES,
    load_tensors,
    open_chunks,
    save_tensors,
    stream_tensors,
)


def test_the_library_reads_every_dtype_and_odd_shape_that_is_written():
    tensors = {name: torch.arange(6).view(2, 3).to(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    tensors |= {"turned": torch.randn(3, 4).T, "expanded": torch.ones(1).expand(1)}
    save_tensors(Path("saved"), tensors.items(), key="value")
    stream_tensors(Path("streamed"), tensors.items(), {"key": "value"})
    for file in ("saved", "streamed"):
        found = load_file(file)
        assert {n: (t.dtype, t.shape, t.tolist()) for n, t in found.items()} == {
            n: (t.dtype, t.shape, t.tolist()) for n, t in tensors.items()
        }


def test_a_rank_checks_the_blocks_of_its_own_rows_and_no_others():
    weight = torch.randn(2500, 1000)  # 10 MB, in eight blocks
    save_tensors(Path("w.safetensors"), [("w", weight)])
    overwrite("w.safetensors", at=0.45, data=b"\1")
    (chunk,) = open_chunks(Store("."), "w.safetensors")
    for rows in (slice(3, 900), slice(1300, 2500)):
        assert torch.equal(chunk.read(rows), weight[rows])
    with pytest.raises(Damaged, match=r"w\.safetensors"):
        chunk.read(slice(1000, 1100))


def test_a_file_that_another_program_has_rewritten_with_our_metadata_is_read_as_theirs():
    save_tensors(Path("lora"), [("w", torch.ones(4, 4))])
    with safe_open("lora", "pt") as file:
        save_file({"w": torch.zeros(2, 4)}, "resized", file.metadata() | {"note": "rank 2"})
    assert torch.equal(dict(load_tensors(Path("resized")))["w"], torch.zeros(2, 4))
