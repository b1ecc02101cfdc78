"""Checkpoints: `step-000500/` holds `checkpoint.json` and a folder of safetensors for each role."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from videodit.cluster.world import World
from videodit.config.sections import CheckpointSpec
from videodit.core.chunks import Chunk, LazyChunk
from videodit.core.console import warn
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.core.tensor_files import check_finite
from videodit.runs.chunk_files import is_whole, open_chunks, save_chunks
from videodit.runs.record import IN_CHECKPOINT, Record
from videodit.runs.store import ObjectStore, Store

FILE_BYTES = 5 * 10**9
_FILES = "parts.txt"
CALLBACKS = "callbacks"
"""The part that holds the callbacks' state, if they have any."""
_STEP = re.compile(r"step-\d+")

Parts = Mapping[str, Iterable[Chunk]]
"""A rank's share of each part, by names such as `student/transformer`."""


def step_name(step: int) -> str:
    """Name a step's folder. It has no `=`, unlike Lightning's, so it works in an override."""
    return f"step-{step:06d}"


def step_folders(parent: Store) -> dict[int, Store]:
    """Return the `step-N` folders inside one, by step and oldest first."""
    names = [name for name in parent.names() if _STEP.fullmatch(name)]
    return {int(name[5:]): parent / name for name in sorted(names, key=lambda n: int(n[5:]))}


@dataclass(frozen=True)
class Checkpoint:
    """One saved step, whose tensors are read only when they are asked for."""

    folder: Store
    record: Record
    stems: list[str]
    """The names of its tensor files: a part, and after `@` the rank and the file's number."""

    @classmethod
    def open(cls, folder: Store) -> "Checkpoint | None":
        """Open a checkpoint, or return None if it is not whole, as after an unfinished copy."""
        record = Record.load(folder, IN_CHECKPOINT)
        stems = (folder.read(_FILES) or b"").decode().split() if record else []
        if record and stems and all(is_whole(folder, f"{stem}.safetensors") for stem in stems):
            return cls(folder, record, stems)
        return None

    @classmethod
    def find(cls, location: str) -> "Checkpoint | None":
        """Return the checkpoint that a path names, or the newest of a run, or else None."""
        folder = Store.at(location)
        if not _STEP.fullmatch(folder.name) and folder.size(IN_CHECKPOINT) is None:
            return Checkpoints(folder / "checkpoints").newest() or Checkpoints(folder).newest()
        if (checkpoint := cls.open(folder)) is None and folder.names():
            raise UserError(f"{location} is an incomplete checkpoint: choose another")
        return checkpoint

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
        return self.folder.read(f"{CALLBACKS}.safetensors") if self.has(CALLBACKS) else None

    def amend(self, record: Record, callback_state: bytes | None) -> None:
        """Record what happened at this step after it was saved: a validation, or an early stop."""
        _write_index(self.folder, record, self.stems, callback_state)


class Checkpoints:
    """The `checkpoints` folder of a run."""

    def __init__(self, folder: Store) -> None:
        self.folder = folder

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.folder.is_same(self.folder / step_name(checkpoint.record.step))

    def newest(self, *, or_refuse: bool = True) -> Checkpoint | None:
        """Return the newest whole checkpoint. If all are damaged, refuse to start again."""
        damaged = False
        for folder in reversed(step_folders(self.folder).values()):
            if checkpoint := Checkpoint.open(folder):
                return checkpoint
            if not isinstance(folder, ObjectStore) or folder.size(IN_CHECKPOINT) is not None:
                warn(f"{folder} is incomplete, and is passed over")
                damaged = True
        if damaged and or_refuse:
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
            final.delete(IN_CHECKPOINT)  # one that `newest` found damaged
            return final.staging()

        def commit() -> None:
            if unseen := [s for s in stems if staging.size(f"{s}.safetensors") is None]:
                raise RunError(
                    f"the first rank cannot see {unseen[0]}, which another has written: put "
                    "run.dir where all nodes share it"
                )
            may_write()
            _write_index(staging, record, stems, callback_state)
            final.publish(staging)

        staging = world.on_rank_zero(prepare)
        try:
            written = world.on_all(lambda: _write_share(staging, record.step, parts, world))
            stems = sorted(stem for share in written for stem in share)
            world.on_rank_zero(commit)
        except EXPECTED:
            if world.is_rank_zero and not isinstance(staging, ObjectStore):
                with suppress(OSError):
                    staging.delete()  # give a full disk its space back
            raise

    def best(self, settings: CheckpointSpec) -> Store | None:
        """Return the folder of the best checkpoint by `checkpoint.best`, the latest of equals."""
        if not settings.best:
            return None
        scored = []
        for step, folder in step_folders(self.folder).items():
            record = Record.load(folder, IN_CHECKPOINT)
            if record and (score := record.scores.get(settings.best)) is not None:
                scored.append((-score if settings.best_is_least else score, step, folder))
        return max(scored)[2] if scored else None

    def prune(self, step: int, settings: CheckpointSpec) -> None:
        """Delete all but the newest and the best. Those after `step` are damaged: none counts."""
        earlier = [folder for n, folder in step_folders(self.folder).items() if n <= step]
        if old := earlier[: -settings.keep] if settings.keep else []:
            best = self.best(settings)
            for folder in old:
                if folder != best:
                    folder.delete(IN_CHECKPOINT)


def _write_index(
    folder: Store, record: Record, stems: list[str], callback_state: bytes | None
) -> None:
    """Write the files that rank 0 adds to the shares. The record, which counts them, goes last."""
    if callback_state is not None:
        folder.write(f"{CALLBACKS}.safetensors", callback_state)
        stems = sorted({*stems, CALLBACKS})
    folder.write(_FILES, "".join(f"{stem}\n" for stem in stems).encode())
    folder.write(IN_CHECKPOINT, record.dumps())


def _write_share(staging: Store, step: int, parts: Parts, world: World) -> list[str]:
    stems = []
    for part, share in parts.items():
        for number, chunks in enumerate(_in_files(share)):
            check_finite(((region.name, values) for region, values in chunks), step)
            stem = f"{part}@{world.rank}" if world.size > 1 or number else part
            stems.append(f"{stem}-{number}" if number else stem)
            with staging.creating(f"{stems[-1]}.safetensors") as path:
                save_chunks(path, chunks)
    return stems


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
