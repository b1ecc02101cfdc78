import pytest

from videodit.core.storage import atomic, write_text


def test_a_failed_write_leaves_the_old_contents_and_no_litter(tmp_path):
    write_text(tmp_path / "out" / "a", "old")
    with pytest.raises(OSError, match="full"), atomic(tmp_path / "out") as scratch:
        write_text(scratch / "b", "new")
        raise OSError("full")
    assert [p.name for p in tmp_path.rglob("*")] == ["out", "a"]


def test_a_folder_is_replaced_whole(tmp_path):
    write_text(tmp_path / "out" / "a", "old")
    with atomic(tmp_path / "out") as scratch:
        write_text(scratch / "b", "new")
    assert [p.name for p in tmp_path.rglob("*")] == ["out", "b"]
