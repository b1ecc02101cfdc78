"""Checkpoints: `step-000500/` holds `checkpoint.json` and a folder of safetensors for each role."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from videodit.cluster.world import World
from videodit.config.sections import CheckpointSpec
from videodit.core.console import warn
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.core.pieces import Piece, Stored, overlay
from videodit.core.tensor_files import check_finite
from videodit.methods.method import STUDENT
from videodit.runs.piece_files import is_whole, open_pieces, save_pieces
from videodit.runs.record import IN_CHECKPOINT, Record
from videodit.runs.store import ObjectStore, Store

FILE_BYTES = 5 * 10**9
_FILES = "parts.txt"
_STEP = re.compile(r"step-\d+")

Parts = Mapping[str, Iterable[Piece]]
"""A rank's share of each part, by names such as `student/transformer`."""


def step_name(step: int) -> str:
    """No `=` as in Lightning's names, so that every path works unquoted as an override."""
    return f"step-{step:06d}"


def step_folders(parent: Store) -> dict[int, Store]:
    """By step, oldest first."""
    names = [name for name in parent.names() if _STEP.fullmatch(name)]
    return {int(name[5:]): parent / name for name in sorted(names, key=lambda n: int(n[5:]))}


@dataclass(frozen=True)
class Checkpoint:
    folder: Store
    record: Record
    stems: list[str]
    """Of its tensor files: a part's name, and after `@` what tells its several files apart."""

    @classmethod
    def open(cls, folder: Store) -> "Checkpoint | None":
        """None unless it is whole. Saving leaves no partial one, but an unfinished copy can."""
        record = Record.load(folder, IN_CHECKPOINT)
        stems = (folder.read(_FILES) or b"").decode().split() if record else []
        if record and stems and all(is_whole(folder, f"{stem}.safetensors") for stem in stems):
            return cls(folder, record, stems)
        return None

    @classmethod
    def find(cls, location: str) -> "Checkpoint | None":
        """The one that a user's path names: itself, or the newest of a run. None if neither."""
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
        raise UserError(f"{location} is no checkpoint, and no run that has one: check the path")

    def served_weights(self, expert: str, averaged: bool = True) -> Iterator[Stored]:
        """What it holds of the student's, with their average if the run kept one."""
        part = f"{STUDENT}/{expert}"
        return overlay(self.read(part), self.read(f"{part}.ema") if averaged else ())

    def has(self, part: str) -> bool:
        return any(stem.partition("@")[0] == part for stem in self.stems)

    def read(self, part: str) -> Iterator[Stored]:
        for stem in self.stems:
            if stem.partition("@")[0] == part:
                yield from open_pieces(self.folder, f"{stem}.safetensors")


class Checkpoints:
    def __init__(self, folder: Store) -> None:
        self.folder = folder

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.folder.is_same(self.folder / step_name(checkpoint.record.step))

    def newest(self, *, or_refuse: bool = True) -> Checkpoint | None:
        """The newest whole one. If all are damaged, starting again would be the wrong guess."""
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
        self, record: Record, parts: Parts, world: World, may_write: Callable[[], None]
    ) -> None:
        """Every rank writes its share, and the first makes it count if `may_write` returns."""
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
            staging.write(_FILES, "".join(f"{stem}\n" for stem in stems).encode())
            staging.write(IN_CHECKPOINT, record.dumps())
            final.publish(staging)

        staging = world.on_first(prepare)
        try:
            written = world.on_all(lambda: _write_share(staging, record.step, parts, world))
            stems = sorted(stem for share in written for stem in share)
            world.on_first(commit)
        except EXPECTED:
            if world.is_first and not isinstance(staging, ObjectStore):
                with suppress(OSError):
                    staging.delete()  # give a full disk its space back
            raise

    def best(self, settings: CheckpointSpec) -> Store | None:
        """Among equals, the later one."""
        scored = []
        for step, folder in step_folders(self.folder).items() if settings.best else ():
            record = Record.load(folder, IN_CHECKPOINT)
            if record and (score := record.scores.get(str(settings.best))) is not None:
                scored.append((-score if settings.best_is_least else score, step, folder))
        return max(scored)[2] if scored else None

    def prune(self, step: int, settings: CheckpointSpec) -> None:
        """A folder after `step` is one that `newest` found damaged, and is not counted."""
        earlier = [folder for n, folder in step_folders(self.folder).items() if n <= step]
        if old := earlier[: -settings.keep] if settings.keep else []:
            best = self.best(settings)
            for folder in old:
                if folder != best:
                    folder.delete(IN_CHECKPOINT)


def _write_share(staging: Store, step: int, parts: Parts, world: World) -> list[str]:
    stems = []
    for part, share in parts.items():
        for number, pieces in enumerate(_in_files(share)):
            check_finite(((region.name, values) for region, values in pieces), step)
            stem = f"{part}@{world.rank}" if world.size > 1 or number else part
            stems.append(f"{stem}-{number}" if number else stem)
            with staging.creating(f"{stems[-1]}.safetensors") as path:
                save_pieces(path, pieces)
    return stems


def _in_files(share: Iterable[Piece]) -> Iterator[list[Piece]]:
    """So that the host never holds a copy of all of a large part."""
    pieces: list[Piece] = []
    size = 0
    for piece in (piece for piece in share if piece.region.size):
        if pieces and size + piece.values.nbytes > FILE_BYTES:
            yield pieces
            pieces, size = [], 0
        pieces.append(piece)
        size += piece.values.nbytes
    if pieces:
        yield pieces
