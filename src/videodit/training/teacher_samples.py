"""The teacher's own samples, which stand in for the videos that a file of prompts lacks.

A prompt is sampled when a step first draws it, and its latents go into the cache. So a run pays
only for the prompts that it reaches, and later passes, launches and runs pay nothing.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from videodit.config.identity import teacher_sampler
from videodit.config.validation import NO_DENSE_STEPS
from videodit.core.batch import EncodedClip, Latents
from videodit.core.device import to_device
from videodit.core.errors import Damaged, RunError
from videodit.core.seeding import derive_seed
from videodit.data.shards.tensors import narrowed
from videodit.data.source import Source
from videodit.files.atomic import cache_dir, write_bytes
from videodit.files.checksums import digest_of
from videodit.files.tensor_files import tensors_from_bytes, tensors_to_bytes
from videodit.inference.generation import Generator
from videodit.methods.method import TEACHER
from videodit.training.module import VideoModule

CACHE = "teacher-samples"


class TeacherSamples:
    """Gives prompts the latents that a module's teacher samples for them."""

    def __init__(
        self, module: VideoModule, generator: Generator, sources: Mapping[int, Source]
    ) -> None:
        """`sources` are those of `data.train` that hold prompts, by their number."""
        self._context, self._teacher = module.context, module.denoisers[TEACHER]
        sampler = generator.sampler.model_copy(update=NO_DENSE_STEPS)  # those are the student's
        self._generator, self._sources = replace(generator, sampler=sampler), sources
        self._folder = cache_dir(CACHE) / _digest_of_teacher(module)

    def fill(self, clips: list[EncodedClip], sources: list[int]) -> list[EncodedClip]:
        """Return a step's clips, each prompt with its sample. All ranks must call it.

        `sources` has the number of each clip's source.
        """
        mesh, world = self._context.mesh, self._context.world
        files = [self._file(clip, source) for clip, source in zip(clips, sources, strict=True)]
        prompts = {file: clip for file, clip in zip(files, clips, strict=True) if file}
        found: dict[Path, Latents] = {}

        def read() -> set[int]:
            for file in prompts:
                with suppress(FileNotFoundError, Damaged):
                    found[file] = tensors_from_bytes(file.read_bytes(), str(file))
            return {number for number, file in enumerate(prompts) if file not in found}

        # Ranks that split a sample's tokens may not see the same cache, and must sample together.
        lacking, size = world.on_all(read), mesh.sample.size
        by_group = [set().union(*lacking[n : n + size]) for n in range(0, world.size, size)]
        todo = [file for number, file in enumerate(prompts) if number in by_group[mesh.data_rank]]
        for turn in range(max(map(len, by_group))):
            if turn < len(todo):
                file = todo[turn]
                found[file] = self._sample(prompts[file])
                world.on_all(partial(_store, file, found[file], prompts[file].name))
            else:  # sharded ranks must all run every forward pass
                self._sample(clips[0])
                world.on_all(lambda: None)

        device, filled = self._context.compute.device, []
        for clip, path in zip(clips, files, strict=True):
            if path:
                latents = {m: to_device(found[path][m], device).float() for m in clip.latents}
                clip = replace(clip, latents=latents)
            filled.append(clip)
        return filled

    def _file(self, clip: EncodedClip, source: int) -> Path | None:
        """Return where a prompt's sample is kept, or None for a clip that has a video."""
        if source not in self._sources:
            return None
        stats = self._sources[source].stats
        pictures = stats.fingerprint if stats.roles else None
        name = digest_of(clip.name, clip.caption, clip.shape, pictures)
        return self._folder / f"{name}.safetensors"

    def _sample(self, clip: EncodedClip) -> Latents:
        # The name holds the line's number, so a prompt that is repeated gets another sample.
        seed = derive_seed(self._context.config.seed, "teacher's sample", clip.name, clip.caption)
        return self._generator.latents(self._teacher, clip, seed, 0, self._context.stop_if_asked)


def _store(file: Path, latents: Latents, name: str) -> None:
    if not all(x.isfinite().all() for x in latents.values()):
        raise RunError(f"the teacher's sample of {name} is not finite: lower validation.guidance")
    write_bytes(file, tensors_to_bytes(narrowed(latents)))


def _digest_of_teacher(module: VideoModule) -> str:
    """Digest all that decides a sample, apart from its prompt."""
    own, context = module.config.role(TEACHER), module.context
    parts = (own.model, own.task, own.precision, own.adapter)
    weights = module.record().base_digests  # they tell apart two exports that had the same path
    return digest_of(
        [(part.identity(), context.code.get(part.target)) for part in parts],
        own.init_from,
        [weights[f"{TEACHER}/{expert}"] for expert in own.model.experts()],
        teacher_sampler(own.validation.model_dump(mode="json")),
        own.seed,
        context.compute.dtype_name,
    )
