"""Damage as disks and copies do it, and a user's own files among videodit's."""

import os
from pathlib import Path

FOREIGN = {".git/HEAD": b"ref: main", "NOTES.md": b"mine", "transformer/mine.safetensors": b"1"}


def overwrite(file, at=0.5, data=bytes(64)):
    """Change bytes at a share of a file's length, and keep its size and its date."""
    file, before = Path(file), Path(file).stat()
    with file.open("r+b") as opened:
        opened.seek(start := int(before.st_size * at))
        opened.write(data[: before.st_size - start])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def respell(file, old, new):
    raw = Path(file).read_bytes()
    assert old in raw
    Path(file).write_bytes(raw.replace(old, new, 1))


def add_foreign(folder):
    for name, data in FOREIGN.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


def has_foreign(folder):
    return all(Path(folder, name).read_bytes() == data for name, data in FOREIGN.items())


def tree(folder):
    """A folder's files by relative path, hidden ones too."""
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
