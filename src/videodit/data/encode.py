"""`videodit encode`: filling a folder of encoded tars for each source.

Each source shard becomes one tar with the same samples in the same order, which keeps a run's
batches the same. Ranks share only the file system. Each writes the pieces of its own samples into a
staging folder, whoever finds a shard's pieces complete writes its tar, and whoever finds all tars
complete moves them into place. So any number of ranks can start, stop and resume.
"""

import re
import shutil
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from videodit.core.batch import Clip, Conditions, trim_padding
from videodit.core.console import warn, with_progress
from videodit.core.device import Compute
from videodit.core.errors import Damaged, Unusable, UserError, redact_urls
from videodit.core.seeding import Slot
from videodit.core.threads import map_in_threads
from videodit.data.encoded import (
    DECODING,
    PLAIN,
    encoders_origin,
    framing,
    manifest_of,
    prompt_name,
    task_encoding,
)
from videodit.data.find_shards import MANIFEST, STAGING, Manifest, shards_on_disk
from videodit.data.open import has_kind, has_sound, layout_options, open_sources
from videodit.data.reader import final_caption, misplaced_stills
from videodit.data.rules import DataSettings
from videodit.data.shards.index import (
    LATENT_KINDS,
    TENSOR_PARTS,
    Entry,
    Member,
    ShardIndex,
    Skip,
    index_beside,
)
from videodit.data.shards.store import load_index
from videodit.data.shards.tar import OWN_SHARD, ShardWriter, index_tar, sample_key, shard_name
from videodit.data.shards.tensors import dump_tensors, join_stored, narrowed
from videodit.data.source import SampleRef, ShardSource, Source
from videodit.files import outputs
from videodit.files.atomic import atomic, remove_unfinished, write_bytes, write_text
from videodit.files.checksums import checksum_of, digest_of, digest_of_file
from videodit.files.locks import locked, take_lock
from videodit.files.read import File, window
from videodit.files.tensor_files import tensors_from_bytes, tensors_to_bytes
from videodit.models.encoders import Encoders

_CLAIM = ".claim"


@dataclass
class EncodeResult:
    """How many latents and captions this rank encoded, and whether every folder is complete."""

    folders: list[Path]
    latents: int = 0
    text: int = 0
    truncated: int = 0
    finished: bool = True


def encode(
    settings: DataSettings,
    out: Path,
    compute: Compute,
    rank: int = 0,
    world: int = 1,
    dtype: str | None = None,
) -> EncodeResult:
    """Encode `data.train` into `out`, or into `out/source-N` for each of several sources.

    Latents are stored in `dtype`, `bf16` or `fp32`. Without one, a pretrained model's take the
    compute dtype, and those that `out` has already stay as they are.
    """
    if settings.data.views.is_random:
        raise UserError(
            "encoding fixes one view of each clip: remove the random data.crop, data.flip or "
            "data.window, and use data.window=all for more of a long video"
        )
    if settings.task.draws_inputs:
        raise UserError("encoding fixes one mask for each clip: add task.masks=[]")
    sources = open_sources(settings, "train")
    if has_kind(sources, "synthetic", *LATENT_KINDS):
        raise UserError("data.train holds latents already: train on it as it is")
    if has_kind(sources, "prompt"):
        raise UserError("data.train holds prompts with no video to encode: train on it as it is")
    settings = replace(settings, model=settings.model.with_sound(has_sound(sources)))
    settings.model.check_files(encoders=("codec", "text", "image", "sound"))
    folders = [out / f"source-{n}" for n in range(len(sources))] if len(sources) > 1 else [out]
    for folder in folders:
        outputs.check_writable(folder, folder)
        visible = any(not name.startswith(".") for name in outputs.names_in(folder))
        if (folder.is_file() or visible) and not (folder / MANIFEST).exists():
            raise UserError(
                f"{folder} holds files that `videodit encode` did not write: name another"
            )
    result = EncodeResult(folders)
    encoders = Encoders(settings.model, compute, settings.data.offload_text_encoder)
    writers = [
        EncodedFolder(settings, source, number, folders[number], encoders, result, dtype)
        for number, source in enumerate(sources)
    ]
    with ExitStack() as held:
        for writer in writers:
            writer.fill(rank, world, held)
    return result


@dataclass(frozen=True)
class _Job:
    """One sample to encode. Its `keys` digest all that its latents, and its text, depend on."""

    number: int
    entry: Entry
    sample: SampleRef
    keys: dict[str, str]
    first: int
    """The number of the first job for the same sample, whose encoded pieces its repeats share."""


class EncodedFolder:
    """The folder of one source's encoded tars, which any number of ranks fill together."""

    def __init__(
        self,
        settings: DataSettings,
        source: Source,
        number: int,
        path: Path,
        encoders: Encoders,
        result: EncodeResult,
        dtype: str | None,
    ) -> None:
        assert isinstance(source, ShardSource)
        by_default = encoders.compute.dtype_name if settings.model.pretrained else "fp32"
        self._given_dtype, self._is_narrow = dtype, (dtype or by_default) == "bf16"
        self._settings, self._source, self._path = settings, source, path
        self._encoders, self._result, self._staging = encoders, result, path / STAGING
        ids = {part: str(value) for part, value in settings.model.encoder_ids().items()}
        self._encoding = ids | {
            "framing": framing(settings, settings.data, number),
            "decoding": str(DECODING),
            "origin": encoders_origin(settings),
        }
        if settings.data.captions:
            self._encoding["captions"] = str(settings.data.captions)
        self._extra_kinds, self._for_task = settings.task.needs.roles, []
        if (task := task_encoding(settings)) != PLAIN:
            self._encoding["task"], self._for_task = task, [task, ids.get("image")]
        self._truncates = settings.model.caption_overflow()
        self._earlier: dict[str, tuple[File, Member]] = {}
        manifest = manifest_of(source.pattern, layout_options(settings, "train"))
        assert manifest is not None
        self._manifest = replace(manifest, shards=len(source.shards))

    def fill(self, rank: int, world: int, held: ExitStack) -> None:
        """Encode this rank's share of what is missing, and publish the tars once all is there."""
        source, settings = self._source, self._settings
        with self._lock():
            if _claim(self._path, digest_of(source.stats.fingerprint, self._encoding), held):
                remove_unfinished(self._path)
                _remove_damaged(self._path)
            # Only what earlier encodings published is reused: staged tars would differ by rank.
            for tar in shards_on_disk(self._path):
                for entry in load_index(tar).entries:
                    for part in TENSOR_PARTS:
                        self._earlier[entry.details["keys"][part]] = tar, entry.members[part]
            # The encoding of an unrelated dataset is never replaced.
            before = _read_manifest(self._path)
            if before is None:
                self._manifest.save(self._path)
            elif self._earlier and redact_urls(before.source) != self._manifest.source:
                wanted = (job for shard in range(len(source.shards)) for job in self._jobs(shard))
                if not any(job.keys["latents"] in self._earlier for job in wanted):
                    raise UserError(
                        f"{self._path} holds the encoding of {before.source}: name another folder "
                        "with --out, or delete that one"
                    )
        if rank == 0:
            prompts = {"", settings.negative_prompt, settings.guidance_prompt or ""}
            for prompt in {*prompts, *settings.other_prompts}:
                path = self._path / prompt_name(prompt, self._encoding["text"])
                with suppress(FileNotFoundError, Damaged):
                    tensors_from_bytes(path.read_bytes(), str(path))
                    continue
                write_bytes(path, tensors_to_bytes(narrowed(self._encode_text(prompt))))
            for skip in source.skips():
                warn(f"skipping {skip}")
        plans, position = [], 0
        for shard in range(len(source.shards)):
            jobs = self._jobs(shard)
            plans.append(
                plan := digest_of(shard, self._encoding, [(j.entry.name, j.keys) for j in jobs])
            )
            mine = jobs[(rank - position) % world :: world]
            position += len(jobs)
            if not self._is_done(shard, plan):
                self._write_pieces(shard, plan, mine)
                self._write_tar(shard, plan, jobs)
        self._result.finished &= self._publish(plans)

    def _jobs(self, shard: int) -> list[_Job]:
        view, jobs = self._settings.data.views.fixed, list[_Job]()
        captions = [self._encoding["captions"]] if "captions" in self._encoding else []
        firsts: dict[SampleRef, int] = {}
        for number, (shape, entry) in enumerate(self._source.entries(shard)):
            more: list[object] = [*self._for_task, *filter(None, [self._given_dtype])]
            if extras := entry.extras(self._source.rules.extra_kinds):
                with self._source.shards[shard].open() as file:
                    for name, extra in extras.items():
                        more.append((name, digest_of_file(window(file, extra.offset, extra.size))))
            if self._has_sound(entry):
                more.append(self._encoding["sound"])
            if cut := entry.details.get("cut"):
                more.append(tuple(cut[1:]))
            if entry.info and (entry.info.special or entry.extras(self._extra_kinds)):
                more += [2, entry.own.get("inverts_mask")]  # `DECODING` 1 misread these
            if misplaced := misplaced_stills(self._source.rules, entry, shape, view):
                more.append(misplaced)
            keys = {
                "latents": digest_of(entry.digest, shape, view, self._encoding["codec"], *more),
                "text": digest_of(entry.caption_digest, self._encoding["text"], *captions),
            }
            sample = self._source.reference(shard, shape, entry)
            jobs.append(_Job(number, entry, sample, keys, firsts.setdefault(sample, number)))
        return jobs

    def _has_sound(self, entry: Entry) -> bool:
        return "sound" in self._encoding and entry.may_sound

    def _encode_text(self, text: str) -> Conditions:
        conditions = self._encoders.text.encode(text)
        return conditions | {"text": trim_padding(conditions["text"])}

    def _write_pieces(self, shard: int, plan: str, jobs: list[_Job]) -> None:
        def read(job: _Job) -> tuple[_Job, str, Clip | Unusable | None]:
            with self._source.shards[shard].open() as file:
                caption = final_caption(self._source.rules, file, job.entry)
            if not self._lacks(plan, job, "latents"):
                return job, caption, None
            try:
                clip = job.sample.read(self._settings.data.views.fixed, self._extra_kinds)
            except Unusable as reason:
                return job, caption, reason
            assert isinstance(clip, Clip)
            return job, caption, clip

        todo = [job for job in jobs if job.first == job.number and not self._is_ready(plan, job)]
        doing = f"Encoding shard {shard + 1:,} of {len(self._source.shards):,}"
        for job, caption, clip in with_progress(map_in_threads(read, todo), len(todo), doing):
            if isinstance(clip, Unusable):
                warn(f"skipping {job.sample}: {clip}")
                write_text(self._piece(plan, job, "failed"), str(clip))
                continue
            if clip is not None:
                encoded = self._settings.task.encode(clip, self._encoders, Slot(0, 0, 0))
                tensors = join_stored(*encoded)
                if self._is_narrow:
                    tensors |= {
                        n: x.bfloat16() for n, x in tensors.items() if x.is_floating_point()
                    }
                write_bytes(self._piece(plan, job, "latents"), dump_tensors(tensors))
                self._result.latents += 1
            if self._lacks(plan, job, "text"):
                write_bytes(
                    self._piece(plan, job, "text"), dump_tensors(self._encode_text(caption))
                )
                self._result.text += 1
                self._result.truncated += self._truncates(caption)

    def _write_tar(self, shard: int, plan: str, jobs: list[_Job]) -> None:
        with self._lock():
            if self._is_done(shard, plan) or not all(self._is_ready(plan, job) for job in jobs):
                return
            tar, skipped = self._staged(plan), []
            source, rules = self._source.shards[shard], self._source.rules
            with atomic(tar) as scratch, ShardWriter(scratch) as writer, source.open() as file:
                for job in jobs:
                    if (failure := self._piece(plan, job, "failed")).exists():
                        skipped.append(Skip(str(job.sample), failure.read_text()))
                        continue
                    key, caption = sample_key(job.number), final_caption(rules, file, job.entry)
                    checksums = {"caption": checksum_of(caption.encode())}
                    for part in TENSOR_PARTS:
                        if job.keys[part] in self._earlier:
                            earlier, member = self._earlier[job.keys[part]]
                            with earlier.open() as published:
                                piece = member.read(published)
                        else:
                            piece = self._piece(plan, job, part).read_bytes()
                        writer.add(key, f"{part}.safetensors", piece)
                        checksums[part] = checksum_of(piece)
                    details = {
                        "shape": astuple(job.sample.shape),
                        "encoding": self._encoding,
                        "keys": job.keys,
                        "sound": self._has_sound(job.entry),
                        "checksums": checksums,
                    }
                    record = {"fps": job.sample.shape.fps, "encoded": details}
                    writer.describe(key, job.entry.name, caption, record)
            index = replace(index_tar(File.at(tar)), skipped=skipped, made_from=plan)
            write_text(index_beside(tar), index.dumps())
            shutil.rmtree(self._staging / plan, ignore_errors=True)

    def _publish(self, plans: list[str]) -> bool:
        with self._lock():
            if not all(self._is_done(shard, plan) for shard, plan in enumerate(plans)):
                return False
            for shard, plan in enumerate(plans):
                tar = self._path / shard_name(shard)
                if (staged_index := index_beside(self._staged(plan))).exists():
                    # In this order, so that a kill never leaves an index beside another's tar.
                    index_beside(tar).unlink(missing_ok=True)
                    if (staged := self._staged(plan)).exists():
                        staged.replace(tar)
                    staged_index.replace(index_beside(tar))
            for file in sorted(self._path.iterdir()):
                name = re.fullmatch(rf"{OWN_SHARD}(\.index\.json)?", file.name)
                if name and int(name[1]) >= len(plans):
                    file.unlink()
            self._manifest.save(self._path)
            shutil.rmtree(self._staging, ignore_errors=True)
        return True

    def _is_done(self, shard: int, plan: str) -> bool:
        if index_beside(self._staged(plan)).exists():
            return True
        tar = self._path / shard_name(shard)
        index = ShardIndex.load(index_beside(tar))
        return bool(
            index
            and index.made_from == plan
            and tar.exists()
            and tar.stat().st_size == index.shard_size
        )

    def _is_ready(self, plan: str, job: _Job) -> bool:
        failed = self._piece(plan, job, "failed").exists()
        return failed or not any(self._lacks(plan, job, part) for part in TENSOR_PARTS)

    def _lacks(self, plan: str, job: _Job, part: str) -> bool:
        return job.keys[part] not in self._earlier and not self._piece(plan, job, part).exists()

    def _staged(self, plan: str) -> Path:
        return self._staging / f"{plan}.tar"

    def _piece(self, plan: str, job: _Job, part: str) -> Path:
        return self._staging / plan / f"{job.first}.{part}"

    def _lock(self) -> AbstractContextManager[None]:
        self._path.mkdir(parents=True, exist_ok=True)
        return locked(self._path / ".lock", f"writing in {self._path}")


def _claim(folder: Path, job: str, held: ExitStack) -> bool:
    """Join the ranks of `job`, a digest of the settings, until `held` closes.

    Return whether this is the first of them. The caller holds the folder's lock. Every live rank
    keeps a shared lock on a file that names its job.
    """
    file = held.enter_context((folder / _CLAIM).open("a+"))
    file.seek(0)
    is_first = take_lock(file) != "busy"
    if is_first:
        file.truncate(0)
        print(job, end="", file=file, flush=True)
    elif file.read() != job:
        raise UserError(
            f"another process is encoding into {folder}, with other settings: wait for it, or "
            "name another folder"
        )
    take_lock(file, shared=True)
    return is_first


def _read_manifest(folder: Path) -> Manifest | None:
    with suppress(Damaged):
        return Manifest.load(str(folder / MANIFEST))
    return None


def _remove_damaged(folder: Path) -> None:
    """Delete the encoded tars that are not whole, and refuse a folder that has any other tar."""
    manifest = _read_manifest(folder)
    for shard in shards_on_disk(folder):
        tar, name = Path(shard.location), re.fullmatch(OWN_SHARD, shard.name)
        index = ShardIndex.load(index_beside(tar))
        if name:
            with suppress(UserError):
                found = index_tar(shard)
                is_encoded = all(entry.kind == "encoded" for entry in found.entries)
                is_as_indexed = not index or index.entries == found.entries
                if is_encoded and is_as_indexed and not found.skipped:
                    continue
        is_counted = name and manifest and int(name[1]) < manifest.shards
        if not (is_counted or (name and index and index.made_from)):
            raise UserError(f"{tar} was not written by `videodit encode`: move it away")
        warn(f"{tar} is damaged, so it is encoded again")
        (folder / STAGING).mkdir(exist_ok=True)
        tar.unlink()
        index_beside(tar).unlink(missing_ok=True)
