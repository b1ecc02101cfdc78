"""Reading one sample from its shard: decoding raw media, or loading stored latents."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import BinaryIO

import torch
from torch import Tensor

from videodit.core.batch import Clip, EncodedClip, Preview, to_pixels
from videodit.core.errors import Damaged, Unusable, UserError
from videodit.core.shapes import ClipShape
from videodit.data.buckets import Cut
from videodit.data.rules import Rules
from videodit.data.shards.index import LATENT_KINDS, SOUND_FILE, TENSOR_PARTS, Entry, Member
from videodit.data.shards.tar import read_caption
from videodit.data.shards.tensors import (
    ENCODE_AGAIN,
    load_pickled_tensor,
    read_bytes,
    read_tensors,
    split_stored,
)
from videodit.files.cache import cache_dir, cached_json
from videodit.files.checksums import checksum_of, digest_of
from videodit.files.read import File, window
from videodit.files.tensor_files import tensor_of
from videodit.media.frames import BACKGROUND, MediaInfo, View
from videodit.media.images import resize
from videodit.media.read import (
    first_frame,
    frame_marks,
    frame_numbers,
    probe,
    read_clip,
    read_clip_sound,
    read_frames,
    stack,
)

VISUAL_EXTRAS = ("source", "control", "mask", "reference")
_SHORT_FRAMES = 256
"""A video of no more frames is counted from its start, which spares the cache a file."""


def read_sample(
    rules: Rules,
    shard: File,
    entry: Entry,
    shape: ClipShape,
    view: View,
    extras: Collection[str] = (),
) -> Clip | EncodedClip:
    """Read one sample. `extras` are the kinds of picture to decode beside the target.

    A sample that has changed or been damaged is an error, since skipping it would change a run.
    """

    def read() -> Clip | EncodedClip:
        with shard.open() as file:
            if entry.kind in LATENT_KINDS:
                return _load_latents(rules, file, entry, shape)
            return _decode(rules, shard, file, entry, shape, view, extras)

    try:
        return read()
    except Unusable:
        if shard.has_changed():
            raise changed_during_run(shard) from None
        if "checksums" not in entry.details:
            raise
    shard.forget()  # the damage may be in the local copy alone
    try:
        return read()
    except Unusable:
        raise Damaged.file(shard.location, ENCODE_AGAIN) from None


def _load_latents(rules: Rules, file: BinaryIO, entry: Entry, shape: ClipShape) -> EncodedClip:
    caption, members = final_caption(rules, file, entry), entry.members
    if entry.kind == "encoded":
        sums = entry.details.get("checksums", {})
        stored, texts = (read_tensors(file, members[part], sums.get(part)) for part in TENSOR_PARTS)
        if sums and sums["caption"] != checksum_of(caption.encode()):
            raise Unusable("its caption differs from its checksum")
        latents, conditions = split_stored(stored)
        return EncodedClip(entry.name, caption, shape, latents, conditions | texts)

    def load(part: str) -> Tensor:
        if entry.kind == "primus_latents":
            return load_pickled_tensor(file, members[part])
        data = read_bytes(file, members[part])
        return tensor_of(data, members[part].extension, entry.details["shapes"][part])

    video, text = map(load, TENSOR_PARTS)
    if not (video.isfinite().all() and text.isfinite().all()):
        raise Unusable("its tensors hold an inf or a NaN")
    if not rules.is_normalized(entry.kind):
        video = rules.latents.normalise(video.float())
    return EncodedClip(entry.name, caption, shape, {"video": video[None]}, {"text": text[None]})


def _decode(
    rules: Rules,
    shard: File,
    file: BinaryIO,
    entry: Entry,
    shape: ClipShape,
    view: View,
    extras: Collection[str],
) -> Clip:
    caption, cut = final_caption(rules, file, entry), _cut_of(entry, shape, view)
    others = {name: _extra(shard, file, entry, name, cut, view) for name in entry.extras(extras)}
    pixels, sound = _target(shard, file, entry, cut, view), None
    for name, frame in misplaced_stills(rules, entry, shape, view).items():
        if pixels is not None and name in others and len(others[name]) == 1:
            others[name] = pixels[[frame]]
    if rules.latents.sound and entry.may_sound:
        apart, rate = SOUND_FILE in entry.members, rules.latents.sound.rate
        content = _content(file, entry.members[SOUND_FILE if apart else "target"])
        sound = read_clip_sound(content, shape, view, cut.first or 0, rate, apart)
    preview = Preview(entry.own.get("seed"), entry.own.get("strength"))
    return Clip(entry.name, caption, shape, pixels, others, sound, preview)


def final_caption(rules: Rules, file: BinaryIO, entry: Entry) -> str:
    """Return a sample's caption as the model gets it. That of latents is final already."""
    stored = read_caption(file, entry.members)
    if entry.kind in LATENT_KINDS:
        return stored
    return rules.captions.of(stored, is_preview=rules.previews and entry.kind == "prompt")


def misplaced_stills(rules: Rules, entry: Entry, shape: ClipShape, view: View) -> dict[str, int]:
    """Return the source pictures that show an end of the file which this sample does not reach.

    Each comes with the sample's own frame that takes its place.
    """
    are_first_and_last_frames = rules.needs.motion and not rules.needs.source
    if not (are_first_and_last_frames and entry.info and "source.0" in entry.members):
        return {}
    cut = _cut_of(entry, shape, view)
    first, numbers = cut.first or 0, cut.numbers()
    after = entry.info.frames_at(shape.fps) - first - shape.frames
    after = entry.info.frames - 1 - numbers[-1] if numbers else after
    ends = {"source.0": (first, 0), "source.1": (after, -1)}
    return {name: own for name, (gap, own) in ends.items() if gap > 0 and name in entry.members}


def changed_during_run(shard: File) -> UserError:
    return UserError(
        f"{shard.location} has changed during the run: put it back and resume, or set a new "
        "run.dir to train on what it holds now"
    )


def _cut_of(entry: Entry, shape: ClipShape, view: View) -> Cut:
    first = first_frame(entry.info, shape, view) if entry.info else 0
    return entry.details.get("cut") or Cut(shape, first)


def _target(shard: File, file: BinaryIO, entry: Entry, cut: Cut, view: View) -> Tensor | None:
    if entry.kind == "prompt":
        return None
    member, shape, first = entry.members["target"], cut.shape, cut.first or 0
    if entry.kind == "primus_frames":
        video = load_pickled_tensor(file, member)[:, first : first + shape.frames]
        if not (video.abs() <= 1.5).all():
            raise Unusable("its frames are not in the range -1 to 1")
        pictures = to_pixels(video[None]).numpy()
        return stack((resize(p, shape.height, shape.width, view) for p in pictures), shape, view)
    if numbers := cut.numbers():
        return read_frames(
            _content(file, member), shape, view, numbers, _marks(shard, entry, member)
        )
    return read_clip(_content(file, member), shape, view, first)


def _extra(shard: File, file: BinaryIO, entry: Entry, name: str, cut: Cut, view: View) -> Tensor:
    kind, first = name.partition(".")[0], cut.first or 0
    content = _content(file, member := entry.members[name])
    try:
        info = _surveyed(shard, member)[0] if _is_long(entry) else probe(content)
        # Each frame goes with the target's of the same number. Only an extra with a clock of its
        # own, and another number of frames, goes by its times.
        goes_by_frame = False
        if kind != "reference" and entry.info and min(entry.info.frames, info.frames) > 1:
            has_no_clock = None in (entry.info.seconds, info.seconds) or cut.step is not None
            goes_by_frame = has_no_clock or info.frames == entry.info.frames
        if goes_by_frame:
            target = entry.members["target"]
            numbers = cut.numbers() or frame_numbers(
                _content(file, target), cut.shape, first, _marks(shard, entry, target)
            )
            pixels = read_frames(content, cut.shape, view, numbers, _marks(shard, entry, member))
        else:
            pixels = read_extra(content, info, kind, cut.shape, view, first)
    except Unusable as reason:
        raise Unusable(f"its {kind} is unusable: {reason}") from None
    return 255 - pixels if kind == "mask" and entry.own.get("inverts_mask") else pixels


def _is_long(entry: Entry) -> bool:
    return entry.info is not None and entry.info.frames > _SHORT_FRAMES


def _marks(shard: File, entry: Entry, member: Member) -> Sequence[float]:
    return _surveyed(shard, member)[1] if _is_long(entry) else ()


@lru_cache(maxsize=256)
def _surveyed(shard: File, member: Member) -> tuple[MediaInfo, Sequence[float]]:
    """Return a member's probe and its `frame_marks`. Both read all of it, so they are cached."""

    def survey() -> list[object]:
        with shard.open() as file:
            content = _content(file, member)
            return [asdict(probe(content)), frame_marks(content)]

    info, marks = cached_json(cache_dir("marks") / f"{digest_of(shard.key, member)}.json", survey)
    return MediaInfo(**info), marks


def _content(file: BinaryIO, member: Member) -> BinaryIO:
    member.check(file)
    return window(file, member.offset, member.size)


def read_extra(
    content: BinaryIO, info: MediaInfo, kind: str, shape: ClipShape, view: View, first: int
) -> Tensor:
    """Decode an extra picture or video, cut in space and time as the target is.

    A still stays one frame. Of a reference, the whole first frame is fitted to the clip's size
    instead, on a white background.
    """
    if kind != "reference":
        if info.frames == 1:
            shape, first = replace(shape, frames=1), 0
        return read_clip(content, shape, view, first)
    scale = min(shape.height / info.height, shape.width / info.width)
    height, width = (max(1, round(side * scale)) for side in (info.height, info.width))
    top, left = (shape.height - height) // 2, (shape.width - width) // 2
    canvas = torch.full((1, shape.height, shape.width, 3), BACKGROUND, dtype=torch.uint8)
    picture = read_clip(content, ClipShape(1, height, width, shape.fps))
    canvas[:, top : top + height, left : left + width] = picture
    return canvas
