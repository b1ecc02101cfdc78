"""Checking an export against the list of files in its record."""

from contextlib import suppress
from pathlib import Path

from videodit.core.console import warn
from videodit.core.errors import Damaged
from videodit.files.inventory import CHANGED_ON_PURPOSE, is_edited
from videodit.files.store import ObjectStore, Store
from videodit.files.tensor_files import check_whole, read_header
from videodit.runs.migrate import unlisted_files
from videodit.runs.record import IN_EXPORT, Record


def open_export(folder: Store) -> Record | None:
    """Return an export's record, or None if there is none.

    Raise `Damaged` unless each file of its weights is there. Their values are checked on reading.
    """
    if record := Record.load(folder, IN_EXPORT):
        for name in _weight_files(folder, record):
            if record.files.get(name) not in (None, read_header(folder, name).checksum):
                raise Damaged.file(folder / name, CHANGED_ON_PURPOSE)
    return record


def check_export(folder: Store) -> Record | None:
    """Do as `open_export` does, and read all its weights. Warn of any other file that differs."""
    if (record := open_export(folder)) is None:
        return None
    for name in (weights := _weight_files(folder, record)):
        check_whole(folder, name)
    for name, checksum in record.files.items():
        path = Path(folder.location, name)
        is_read = not (isinstance(folder, ObjectStore) or name in weights or path.suffix == ".md")
        if is_read and path.is_file() and is_edited(path, checksum):
            warn(f"{path} has been changed or damaged since it was exported")
    return record


def whole_export(folder: Store) -> Record | None:
    """Return the record of an export that need not be made again, or else None."""
    with suppress(Damaged):
        return check_export(folder)
    return None


def _weight_files(folder: Store, record: Record) -> list[str]:
    """List the files of what trained. A user may well delete the encoders, or the adapters."""
    names = record.files or unlisted_files(folder, record.models)
    return [name for name in names if name.endswith(".safetensors") and _is_needed(name, record)]


def _is_needed(name: str, record: Record) -> bool:
    if "/" in name:
        return name.partition("/")[0] in record.models
    return record.layout != "diffusers" or ".recipe." in name
