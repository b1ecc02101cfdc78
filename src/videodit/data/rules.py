"""The settings and rules that turn a shard's entries into samples, each in its bucket."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from videodit.core.batch import Needs
from videodit.core.errors import Unusable, UserError
from videodit.core.shapes import ClipShape, LatentFormat
from videodit.data.buckets import (
    Buckets,
    Cut,
    Grid,
    musubi_cuts,
    musubi_size,
    nearest_size,
    windows,
)
from videodit.data.captions import Captions
from videodit.data.order import Window
from videodit.data.shards.index import Entry, ShardIndex, Skip
from videodit.data.spec import DataSpec
from videodit.media.frames import MediaInfo
from videodit.models.family import Family
from videodit.tasks.task import Task

NO_CAPTION = (
    "it has no caption (data.trigger or data.default_caption gives it one, and "
    "data.allow_empty_captions=true accepts that)"
)
Sample = tuple[ClipShape, Entry]


@dataclass(frozen=True)
class DataSettings:
    """The part of a run's config that the data code needs. `Config.data_settings` makes it."""

    data: DataSpec
    model: Family
    task: Task
    seed: int
    global_batch_size: int
    trains_on_prompts: bool
    """Whether the method can train on captions that have no video."""
    takes_teacher_samples: bool
    """Whether it needs videos, and its teacher can sample them for a source of prompts alone."""
    guidance_prompt: str | None
    """The text that the method steers away from, if it guides one of its models."""
    validates: bool
    """Whether validation will run, and so decode latents."""
    negative_prompt: str
    """The text that validation steers away from, if it `samples_with_guidance`."""
    samples_with_guidance: bool
    other_prompts: tuple[str, ...] = ()
    """The texts, beside each sample's own, that the method runs the model on."""
    given: frozenset[str] = frozenset()
    """The dotted keys that the user has set. Other keys give way to what the data needs."""
    ranks_on_host: int = 1
    needs_held_out: bool = False
    """Whether the run cannot do without clips or prompts that never train."""

    @property
    def demo_clips(self) -> int:
        """How many of the demo's clips are the training data. Pretrained weights must ask."""
        asked = self.data.demo_clips
        return int(self.model.pretrained is None) if asked is None else asked

    @property
    def has_training_data(self) -> bool:
        return bool(self.data.train or self.data.synthetic or self.demo_clips)


@dataclass(frozen=True)
class Rules:
    """The settings that decide which samples a file gives, in which buckets, and how they read."""

    buckets: Buckets
    latents: LatentFormat
    allow_empty_captions: bool = False
    allow_prompts: bool = False
    """Whether to accept samples without a video, which only validation and some methods can use."""
    needs: Needs = field(default_factory=Needs)
    grid: Grid = field(default_factory=Grid)
    window: Window = "start"
    captions: Captions = field(default_factory=Captions)
    previews: bool = False
    """Whether the samples are only validated on."""
    overlap: bool = False
    """Whether a video's last window may overlap the one before it, so that its end is seen."""
    latents_normalized: bool | None = None
    """Whether others' latents are normalised. None means MaxDiffusion's are and Primus's not."""
    held_out: tuple[str, ...] = ()
    """The names of the files that are left out, or with `only_held_out`, of the only ones used."""
    only_held_out: bool = False
    holds_out_prompts: bool = False
    """Whether a prompt with no video may be held out too."""

    @property
    def extra_kinds(self) -> tuple[str, ...]:
        """The kinds of extra file that training reads, such as `mask`."""
        return (*self.needs.roles, "audio") if self.latents.sound else self.needs.roles

    def is_normalized(self, kind: str) -> bool:
        """Return whether the latents of this kind of entry are stored as the model takes them."""
        if kind == "encoded" or self.latents_normalized is None:
            return kind != "primus_latents"
        return self.latents_normalized

    def lacks_caption(self, entry: Entry) -> bool:
        """Return whether an entry would go without the caption that its layout expects."""
        return not (entry.caption_digest or entry.details.get("caption_optional") or self.captions)

    def sort(self, index: ShardIndex) -> tuple[list[Sample], list[Skip]]:
        """Split a shard's entries into the usable samples, each with its bucket, and the skips."""
        usable, skipped = [], list(index.skipped)
        for entry in index.entries:
            try:
                samples = self._samples(entry)
            except Unusable as reason:
                skipped.append(Skip(entry.name, str(reason)))
            else:
                if (entry.name in self.held_out) == self.only_held_out:
                    usable += samples
        return usable, [] if self.only_held_out else skipped

    def _samples(self, entry: Entry) -> list[Sample]:
        """Return an entry's samples, or raise `Unusable` with the reason to skip it."""
        if entry.details.get("placeholder") and entry.kind != "encoded":
            try:
                self.captions.of(entry.details["placeholder"])
            except UserError as error:
                raise UserError(f"in the caption of {entry.name}, {error}") from None
        if entry.kind == "encoded":
            return [(ClipShape(*entry.details["shape"]), entry)]
        if shapes := entry.details.get("shapes"):
            shape = self.latents.clip_shape(shapes["latents"], shapes["text"], self.buckets.fps)
            return [(shape, entry)]
        if self.lacks_caption(entry) and not self.allow_empty_captions:
            raise Unusable(NO_CAPTION)
        if self.needs.source and "source.0" not in entry.members:
            raise Unusable(
                "it has no source picture, which this task needs: name one in a table's "
                "source_image column"
            )
        if self.needs.motion and entry.info is not None and entry.info.frames == 1:
            if not (self.previews and "source" in self.needs.roles):
                raise Unusable("it is a still, and this task needs a video")
            # The still becomes a prompt whose video is to start from that picture.
            members = {"source.0" if n == "target" else n: m for n, m in entry.members.items()}
            details = entry.details | {"picture": [entry.info.height, entry.info.width]}
            entry = replace(entry, kind="prompt", members=members, info=None, details=details)
        if entry.info is not None:
            samples = []
            for cut in self._cuts(entry.own, entry.info):
                with_cut = replace(entry, details=entry.details | {"cut": cut})
                samples.append((cut.shape, entry if cut.first is None else with_cut))
            return samples * (1 if self.previews else entry.own.get("num_repeats", 1))
        if not self.allow_prompts:
            raise Unusable(
                "it has no video, so it can serve only in data.val, for method.rollout=simulate "
                "or, in a file of prompts alone, for method.teacher_weight=1"
            )
        if not self.previews:
            return [(self.buckets.main, entry)]
        # A preview has the size that it asks for, on the model's grid, or else its picture's.
        main, own = self.buckets.main, entry.own
        height, width = main.height, main.width
        with suppress(KeyError):
            height, width = nearest_size(self.buckets.sizes, *entry.details["picture"])
        size = self.grid.size(own.get("height", height), own.get("width", width))
        frames = self.grid.length(own.get("frames", main.frames))
        if self.needs.motion and frames == 1:
            raise Unusable("it asks for one frame, and this task makes videos")
        return [(ClipShape(frames, *size, main.fps), entry)]

    def _cuts(self, own: dict[str, Any], info: MediaInfo) -> list[Cut]:
        buckets = self.buckets
        if "resolution" in own:
            buckets = replace(buckets, sizes=(musubi_size(own, info, self.grid),))
        if info.frames > 1 and own.keys() & {"target_frames", "frame_extraction"}:
            size = nearest_size(buckets.sizes, info.height, info.width)
            main = ClipShape(buckets.lengths[0], *size, buckets.fps)
            cuts = musubi_cuts(own, main, info, self.grid, by_time=bool(self.latents.sound))
        else:
            shape = buckets.assign(info)
            overlap_from = self.grid.frames if self.overlap else None
            cuts = (
                windows(buckets, shape, info, overlap_from)
                if self.window == "all"
                else [Cut(shape)]
            )
        if self.needs.motion and not (cuts := [cut for cut in cuts if cut.shape.frames > 1]):
            raise Unusable("it is too short for more than one frame, and this task needs a video")
        return cuts
