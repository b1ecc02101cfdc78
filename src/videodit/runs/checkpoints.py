"""Checkpoints: `step-000500/` holds `checkpoint.json` and a folder of safetensors for each role."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

from videodit.cluster.world import World
from videodit.config.sections import CheckpointSpec
from videodit.core.chunks import Chunk, LazyChunk
from videodit.core.console import warn
from videodit.core.errors import EXPECTED, Damaged, RunError, UserError
from videodit.files.checksums import checksum_of
from videodit.files.paths import with_paths
from videodit.files.store import ObjectStore, Store
from videodit.files.tensor_files import (
    check_finite,
    check_whole,
    open_chunks,
    read_header,
    save_chunks,
)
from videodit.files.tensor_header import Header
from videodit.runs.record import ADAPTERS, IN_CHECKPOINT, Record

FILE_BYTES = 5 * 10**9
_FILES = "parts.txt"
_CALLBACKS = "callbacks.safetensors"
"""The file of the callbacks' state, if they have any."""
_STEP = re.compile(r"step-\d+")
_OURS = re.compile(r"parts\.txt|(callbacks|\w+/[\w.@-]+)\.safetensors")

Parts = Mapping[str, Iterable[Chunk]]
"""A rank's share of each part, by names such as `student/transformer`."""


def step_name(step: int) -> str:
    """Name a step's folder. It has no `=`, unlike Lightning's, so it works in an override."""
    return f"step-{step:06d}"


def step_folders(parent: Store) -> dict[int, Store]:
    """Return the `step-N` folders inside one, by step and oldest first."""
    names = [name for name in parent.names() if _STEP.fullmatch(name)]
    return {int(name[5:]): parent / name for name in sorted(names, key=lambda n: int(n[5:]))}


def is_step(folder: Store) -> bool:
    return bool(_STEP.fullmatch(folder.name))


def run_of(place: Store) -> Store:
    """Return the folder of the run that holds a checkpoint, a kept adapter or an export."""
    is_deeper = is_step(place) and place.parent.name in ("checkpoints", ADAPTERS)
    return place.parent.parent if is_deeper else place.parent


def refuse_if_pruned(place: Store) -> None:
    """Raise UserError, with the steps that remain, if a run has no checkpoint of this name."""
    if not (is_step(place) and place.parent.name == "checkpoints") or _has_been_saved(place):
        return
    if left := [f"{n}" for n, each in step_folders(place.parent).items() if _has_been_saved(each)]:
        kept = run_of(place) / ADAPTERS / place.name
        fix = f"its LoRA is in {kept}" if kept.names() else "checkpoint.keep=0 keeps all"
        raise UserError(
            f"{place} was pruned, or never saved. The steps that remain are {', '.join(left)}; "
            f"{fix}"
        )


@dataclass(frozen=True)
class Checkpoint:
    """One saved step, whose tensors are read only when they are asked for."""

    folder: Store
    record: Record
    stems: list[str]
    """The names of its tensor files: a part, and after `@` the rank and the file's number."""

    @classmethod
    def open(cls, folder: Store) -> "Checkpoint":
        """Open a checkpoint, or raise `Damaged` if a file is missing or its header is not right."""
        if (record := Record.load(folder, IN_CHECKPOINT)) is None:
            raise Damaged.file(folder / IN_CHECKPOINT)
        parts = folder.read(_FILES) or b""
        stems = parts.decode(errors="replace").split()
        if not stems or record.files.get(_FILES) not in (None, checksum_of(parts)):
            raise Damaged.file(folder / _FILES)
        checkpoint = cls(folder, record, stems)
        for name in checkpoint._tensor_files():
            found, listed = read_header(folder, name).checksum, record.files.get(name)
            if listed and listed != found:
                raise Damaged.file(folder / name)
        return checkpoint

    @classmethod
    def find(cls, location: str) -> "Checkpoint | None":
        """Return the checkpoint that a path names, or the newest of a run, or else None."""
        folder = Store.at(location)
        refuse_if_pruned(folder)
        if not is_step(folder) and folder.size(IN_CHECKPOINT) is None:
            return Checkpoints(folder / "checkpoints").newest() or Checkpoints(folder).newest()
        try:
            return cls.open(folder) if folder.names() else None
        except Damaged as error:
            raise incomplete(folder, error) from None

    @classmethod
    def required(cls, location: str) -> "Checkpoint":
        if checkpoint := cls.find(location):
            return checkpoint
        raise UserError(f"{location} is not a checkpoint or a run that has one: check the path")

    def has(self, part: str) -> bool:
        return any(stem.partition("@")[0] == part for stem in self.stems)

    def read(self, part: str) -> Iterator[LazyChunk]:
        for stem in self.stems:
            if stem.partition("@")[0] == part:
                yield from open_chunks(self.folder, f"{stem}.safetensors")

    def callback_state(self) -> bytes | None:
        return self.folder.read(_CALLBACKS) if _CALLBACKS in self._tensor_files() else None

    def check(self, world: World) -> None:
        """Read every byte, each rank a share of the files, and raise `Damaged` on all of them."""

        def check_share() -> None:
            for name in self._tensor_files()[world.rank :: world.size]:
                check_whole(self.folder, name)

        world.on_all(check_share)

    def held(self) -> AbstractContextManager[object]:
        """Keep a live run from pruning it. In an object store that cannot be done."""
        return self.folder.locking(_FILES, shared=True)

    def amend(self, record: Record, callback_state: bytes | None) -> None:
        """Record what happened at this step after it was saved: a validation, or an early stop."""
        _write_record(self.folder, record, callback_state)

    def _tensor_files(self) -> list[str]:
        return sorted({*(f"{s}.safetensors" for s in self.stems), *self.record.files} - {_FILES})


def incomplete(folder: Store, error: Damaged) -> UserError:
    """Return the error for a checkpoint that the user has named."""
    return UserError(f"{folder} is an incomplete checkpoint: choose another. {error}")


class Best(NamedTuple):
    """The saved step with the best score."""

    step: int
    folder: Store
    metric: str
    score: float

    def __str__(self) -> str:
        return f"step {self.step:,}, with {self.metric} = {self.score:.4g}"


class Checkpoints:
    """The `checkpoints` folder of a run."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self.damaged: set[int] = set()
        """The steps whose checkpoints have been passed over."""
        self._records: dict[int, Record | None] = {}
        """The records that `best` has read, but for the newest, which may still be amended."""

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.folder.is_same(self.folder / step_name(checkpoint.record.step))

    def pass_over(self, step: int, error: Damaged) -> None:
        """Warn of a damaged checkpoint, which `newest` then leaves out."""
        self.damaged.add(step)
        folder = self.folder / step_name(step)
        warn(f"{folder} is incomplete or damaged, and is passed over: see {error.location}")

    def newest(self, *, or_refuse: bool = True) -> Checkpoint | None:
        """Return the newest checkpoint that opens. If all are damaged, refuse to start again."""
        for step, folder in reversed(step_folders(self.folder).items()):
            if step not in self.damaged and _has_been_saved(folder):
                try:
                    return Checkpoint.open(folder)
                except Damaged as error:
                    self.pass_over(step, error)
        if self.damaged and or_refuse:
            raise UserError(
                f"no checkpoint in {self.folder} is whole: restore one, or delete that folder "
                "to start again"
            )
        return None

    def save(
        self,
        record: Record,
        parts: Parts,
        world: World,
        may_write: Callable[[], None],
        callback_state: bytes | None = None,
    ) -> None:
        """Write each rank's share. Rank 0 then publishes the checkpoint, if `may_write` returns."""
        final = self.folder / step_name(record.step)

        def prepare() -> Store:
            may_write()
            _delete(final)  # one that `newest` found damaged
            return final.staging()

        def commit() -> None:
            if unseen := [name for name in files if staging.size(name) is None]:
                raise RunError(
                    f"the first rank cannot see {unseen[0]}, which another has written: put "
                    "run.dir where all nodes share it"
                )
            may_write()
            parts = "".join(name.removesuffix(".safetensors") + "\n" for name in sorted(files))
            staging.write(_FILES, parts.encode())
            listed = files | {_FILES: checksum_of(parts.encode())}
            _write_record(staging, replace(record, files=listed), callback_state)
            final.publish(staging)

        staging = world.on_rank_zero(prepare)
        try:
            written = world.on_all(lambda: _write_share(staging, record.step, parts, world))
            files = {name: checksum for share in written for name, checksum in share.items()}
            world.on_rank_zero(commit)
        except EXPECTED:
            if world.is_rank_zero and not isinstance(staging, ObjectStore):
                with suppress(OSError):
                    staging.delete(staging.files())  # give a full disk its space back
            raise

    def best(self, settings: CheckpointSpec) -> Best | None:
        """Return the best checkpoint by `checkpoint.best`, the latest of equals.

        Scores from before `data.val` was changed do not count, since they are of other clips.
        """
        if not (metric := settings.best):
            return None
        scored: dict[str, list[Best]] = {}
        for age, (step, folder) in enumerate(reversed(step_folders(self.folder).items())):
            record = self._records.get(step) or Record.load_if_whole(folder, IN_CHECKPOINT)
            if age:
                self._records[step] = record
            if record and (score := record.scores.get(metric)) is not None:
                clips = record.config["data"]["val"] if metric.startswith("val/") else None
                names = str(with_paths(clips, lambda path: PurePath(path).name))  # it may move
                scored.setdefault(names, []).append(Best(step, folder, metric, score))
        choose = min if settings.best_is_least else max
        return choose(next(iter(scored.values()), []), key=lambda each: each.score, default=None)

    def prune(self, step: int, settings: CheckpointSpec) -> None:
        """Delete all but the newest and the best. Those after `step` are damaged: none counts."""
        folders = step_folders(self.folder).items()
        earlier = [folder for n, folder in folders if n <= step and _has_been_saved(folder)]
        if old := earlier[: -settings.keep] if settings.keep else []:
            best = self.best(settings)
            for folder in old:
                with folder.locking(_FILES, shared=False) as is_unread:
                    if is_unread and not (best and folder == best.folder):
                        _delete(folder)

    def remove_unfinished(self) -> None:
        """Clear what a killed save or prune has left."""
        self.folder.remove_unfinished()
        for folder in step_folders(self.folder).values():
            if isinstance(folder, ObjectStore) and not _has_been_saved(folder):
                folder.delete(list(filter(_OURS.fullmatch, folder.files())))


def _has_been_saved(folder: Store) -> bool:
    """Return False for an unfinished upload, or a pruned folder that a user's files have kept."""
    if isinstance(folder, ObjectStore):
        return folder.size(IN_CHECKPOINT) is not None
    return bool({IN_CHECKPOINT, _FILES, "student"}.intersection(folder.names()))


def _delete(folder: Store) -> None:
    """Delete a checkpoint's own files. Cut short, it leaves their list, and no record."""
    stems = (folder.read(_FILES) or b"").decode(errors="replace").split()
    listed = {_CALLBACKS, *(f"{stem}.safetensors" for stem in stems)}
    if record := Record.load_if_whole(folder, IN_CHECKPOINT):
        listed.update(record.files)
    present = folder.files()
    ours = [IN_CHECKPOINT, *sorted(listed.intersection(present) - {_FILES}), _FILES]
    folder.delete([name for name in ours if name in present])


def _write_record(folder: Store, record: Record, callback_state: bytes | None) -> None:
    """Write the callbacks' state, and last the record, with which the checkpoint counts."""
    if callback_state is not None:
        folder.write(_CALLBACKS, callback_state)
        # An amendment changes this file before the record, so it has only its own checksums.
        record = replace(record, files=record.files | {_CALLBACKS: ""})
    folder.write(IN_CHECKPOINT, record.dumps())


def _write_share(staging: Store, step: int, parts: Parts, world: World) -> dict[str, str]:
    """Write this rank's files, and return their checksums by name."""
    files = {}
    for part, share in parts.items():
        for number, chunks in enumerate(_in_files(share)):
            check_finite(((region.name, values) for region, values in chunks), step)
            stem = f"{part}@{world.rank}" if world.size > 1 or number else part
            name = f"{stem}-{number}.safetensors" if number else f"{stem}.safetensors"
            with staging.creating(name) as path:
                save_chunks(path, chunks)
                files[name] = Header.of(path).checksum
    return files


def _in_files(share: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Group chunks into files, so that the host never holds a copy of all of a large part."""
    chunks: list[Chunk] = []
    size = 0
    for chunk in (chunk for chunk in share if chunk.region.size):
        if chunks and size + chunk.values.nbytes > FILE_BYTES:
            yield chunks
            chunks, size = [], 0
        chunks.append(chunk)
        size += chunk.values.nbytes
    if chunks:
        yield chunks
