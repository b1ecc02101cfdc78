"""The folder beside the output in which `videodit quantize` keeps what it has finished.

A calibration's parts are in `STEP-SAMPLES-ROUNDING`: the source's step, and digests of what decides
the samples and of what decides the rest. The report's videos are in `report-DIGEST`.
"""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import Signals

from videodit.core.console import warn
from videodit.core.errors import Damaged, UserError
from videodit.export.workflow import WORKFLOW
from videodit.files.atomic import UNFINISHED, discard, remove_unfinished, write_text
from videodit.files.cache import cache_dir
from videodit.files.checksums import checksum_of, digest_of
from videodit.files.locks import try_lock
from videodit.files.store import ObjectStore, Store
from videodit.files.tensor_files import read_header
from videodit.runs.idle_launches import IDLE, count_idle_launch
from videodit.runs.record import IN_EXPORT, whole_export


class WorkFolder:
    """The saved parts of the export in `out`, and the marker of one that awaits its report."""

    def __init__(self, out: Store) -> None:
        self._out = out
        self._is_file = out.name.endswith(".safetensors")
        self._marker = beside(out, f".{out.name}.quantized")
        place, self.path = Path(out.location), beside(out, f".{out.name}.quantizing")
        if place.is_mount() or (place.is_dir() and self.path.parent != place.parent):
            self.path = place / f"{UNFINISHED}quantizing"  # a container's own disk would not last

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder, and delete it and the marker if all goes well."""
        self.path.mkdir(parents=True, exist_ok=True)
        with try_lock(self.path / "lock") as is_taken:
            if not is_taken:
                raise UserError(
                    f"another process is writing {self._out}: wait for it, or choose another"
                )
            self._start = self._position()
            try:
                yield
            except BaseException:
                if not (any(self.path.glob("*/*")) or (self.path / IDLE).exists()):
                    shutil.rmtree(self.path)
                raise
            shutil.rmtree(self.path)
            self._marker.unlink(missing_ok=True)

    def check_progress(self, cause: Signals) -> None:
        """Fail a job that cannot finish its next part in time, and would requeue for ever."""
        if self._position() == self._start:
            count_idle_launch(Store.at(self.path), cause, self._start, "saved a part")

    def free_bytes(self) -> int:
        """Return the room on its disk, with what the parts that are there already take."""
        nearest = next(place for place in (self.path, *self.path.parents) if place.exists())
        return shutil.disk_usage(nearest).free + _size(self.path)

    def begun(self) -> list[str]:
        """Return the names of the calibrations that have parts, or whose export awaits a report."""
        names = [folder.name for folder in self.path.glob("[0-9]*/") if any(folder.iterdir())]
        return [marked["parts"], *names] if (marked := self.marked()) else names

    def take_up(self, name: str) -> Path:
        """Return the folder of a calibration's parts, with any samples of another that suit it.

        Of the others only the largest stays, so that one mistyped command loses no work.
        """
        parts = self.path / name
        others = sorted((each for each in self.path.glob("*/") if each != parts), key=_size)
        has_others, is_new = any(map(_size, others)), not parts.exists()
        for sample in self.path.glob(f"{name.rpartition('-')[0]}-*/sample-*"):
            parts.mkdir(exist_ok=True)
            sample.replace(parts / sample.name)
        if is_new and has_others:
            anew = "keeps only their samples" if parts.exists() else "starts anew"
            gone = ". All but the largest set of them are deleted" if others[:-1] else ""
            warn(
                f"the parts in {self.path} are of other settings, weights or clips, so this "
                f"{anew}{gone}"
            )
        for folder in others[:-1]:
            discard(folder)
        for folder in (self.path, parts, *parts.glob("*/")):
            remove_unfinished(folder)
        return parts

    def mark(self, made_from: dict[str, str], places: Sequence[Store]) -> None:
        """Note what the export in `places` was made from, until its report is written too."""
        names = [place.name for place in places]
        marker = {"made_from": made_from, "names": names, "checksum": self._checksum(names)}
        write_text(self._marker, json.dumps(marker))

    def marked(self) -> dict[str, str] | None:
        """Return what the export was made from, if it is still as it was marked."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, Damaged):
            marker = json.loads(self._marker.read_bytes())
            is_same = marker["checksum"] == self._checksum(marker["names"])
            if is_same and (self._is_file or whole_export(self._out)):
                return marker["made_from"]
        return None

    def exported(self) -> Store:
        """Return the marked export: its folder, or the first of its single files."""
        if not self._is_file:
            return self._out
        return self._out.parent / json.loads(self._marker.read_bytes())["names"][0]

    def for_report(self) -> Path:
        """Return the folder of the report's videos, and delete all other parts."""
        videos = self.path / f"report-{digest_of(self._marker.read_bytes())}"
        for folder in [each for each in self.path.glob("*/") if each != videos]:
            discard(folder)
        remove_unfinished(videos)
        return videos

    def _checksum(self, names: Sequence[str]) -> str:
        if not self._is_file:
            return checksum_of(self._out.read(IN_EXPORT) or b"")  # which lists each file's own
        weights = (name for name in names if not name.endswith(WORKFLOW))
        return digest_of([read_header(self._out.parent, name).entries for name in weights])

    def _position(self) -> str:
        """Return a word that changes whenever a part or the export is saved."""
        files = sorted(
            [*self.path.glob("*/**/[!.]*.safetensors"), *filter(Path.exists, [self._marker])]
        )
        return digest_of([(file.name, file.stat().st_mtime_ns) for file in files])


def beside(out: Store, name: str) -> Path:
    """Return a path beside a local output, or in the cache if nothing can be written there."""
    place = Path(out.location)
    if isinstance(out, ObjectStore) or (place.is_dir() and not os.access(place.parent, os.W_OK)):
        return cache_dir("quantizing") / f"{digest_of(out.location)}-{name}"
    return place.with_name(name)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
