import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chunks import flat_pieces
from videodit.core.chunks import Chunk, as_chunks, fill, join
from videodit.core.errors import Damaged, UserError
from videodit.files.store import Store
from videodit.files.tensor_files import open_chunks, read_header, save_chunks

CUTS = st.lists(st.integers(0, 500), max_size=4)


@given(shape=st.lists(st.integers(1, 6), max_size=3), saved=CUTS, loaded=CUTS)
def test_a_tensor_cut_anywhere_loads_under_any_other_cuts(tmp_path_factory, shape, saved, loaded):
    tensor = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)
    folder = tmp_path_factory.mktemp("pieces")
    save_chunks(folder / "file", flat_pieces(tensor, saved))
    stored = list(open_chunks(Store.at(folder), "file"))
    found = torch.full(shape, torch.nan)
    fill(flat_pieces(found, loaded), stored)
    assert torch.equal(found, tensor)
    assert torch.equal(dict(join(stored))["w"], tensor)


def test_a_missing_part_or_a_foreign_tensor_is_refused():
    target = [Chunk.whole("w", torch.zeros(4, 3))]
    *most, _ = flat_pieces(torch.ones(4, 3), [11])
    with pytest.raises(UserError, match="lack 1 of the model's tensors, such as w"):
        fill(target, (chunk.stored() for chunk in most))
    with pytest.raises(UserError, match=r"w of shape \(3, 4\)"):
        fill(target, as_chunks([("w", torch.ones(3, 4))]))


def test_a_file_cut_at_any_byte_is_not_whole(tmp_path):
    save_chunks(tmp_path / "file", [Chunk.whole("w", torch.ones(2, 2))])
    data, store = (tmp_path / "file").read_bytes(), Store.at(tmp_path)
    assert read_header(store, "file").checksum
    for length in range(len(data)):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(Damaged, match="cut short"):
            read_header(store, "cut")
