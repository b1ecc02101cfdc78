"""From one entry of `data.train` to its shards, packing what is not in shards yet."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape
from videodit.core.storage import atomic, cache_dir, write_text
from videodit.core.threads import map_in_threads
from videodit.data.files import File, is_remote
from videodit.data.layouts.dataset import Dataset, LayoutOptions, extension
from videodit.data.layouts.detect import find_dataset, loose_data
from videodit.data.layouts.folders import matched_files
from videodit.data.pack_cache import pack_into_cache
from videodit.data.patterns import expand, missing
from videodit.data.shards.store import local_shards, remote_shards
from videodit.data.shards.writer import ShardWriter
from videodit.media import demo
from videodit.media.read import MEDIA_EXTENSIONS
from videodit.media.write import encode_png, write_mp4

STAGING = ".encoding"
"""Inside a folder that `videodit encode` has not finished."""


def find_shards(pattern: str, options: LayoutOptions, max_skip_share: float) -> list[File]:
    found = find_files(pattern, options)
    if isinstance(found, Dataset):
        return local_shards(pack_into_cache(found, pattern, options, max_skip_share))
    return found


def find_files(pattern: str, options: LayoutOptions) -> list[File] | Dataset:
    """What the pattern names, as it is. Nothing is packed or indexed."""
    names = expand(pattern)
    if is_remote(pattern):
        listed = map_in_threads(lambda url: _remote(url, pattern), names)
        return [shard for shards in listed for shard in shards]
    paths = [Path(name) for name in names]
    for path in paths:
        if (path / STAGING).exists() or (path.is_file() and (path.parent / STAGING).exists()):
            raise UserError(f"`videodit encode` has not finished {path}: run it again")
    shards = [local_shards(path) for path in paths]
    for path, some in zip(paths, shards, strict=True):
        if some and path.is_dir() and (loose := loose_data(path)):
            raise UserError(
                f"{path} holds both {some[0].name} and {loose.name}: name the shards with a "
                "pattern such as '*.tar', or move them away to use the other files"
            )
    if all(shards):
        return [shard for some in shards for shard in some]
    if any(shards):
        raise UserError(f"{pattern} matches both shards and other files: narrow it")
    if len(paths) > 1 and all(extension(p) in MEDIA_EXTENSIONS and p.is_file() for p in paths):
        return matched_files(paths)
    datasets = [find_dataset(path, options) for path in paths]
    items = [item for dataset in datasets for item in dataset.items]
    return replace(datasets[0], items=items)


def demo_video(shape: ClipShape, with_sound: bool = False, count: int = 1) -> Path:
    """The demo's clip at this size, as an mp4 with its caption beside it. Several make a folder."""
    size = f"{shape.frames}x{shape.height}x{shape.width}-{shape.fps:g}fps" + "-sound" * with_sound
    folder = cache_dir("demo") / (f"v{demo.REVISION}-{size}" + f"-{count}" * (count > 1))
    draw = cache(partial(demo.draw_demo, shape))
    for number in range(count):
        if not (video := folder / f"balloon{number or ''}.mp4").exists():
            write_text(video.with_suffix(".txt"), demo.CAPTION)
            sound = demo.play_demo(shape.seconds) if with_sound else None
            write_mp4(video, demo.variation(draw(), number), shape.fps, sound=sound)
    return folder if count > 1 else video


def demo_pairs(shape: ClipShape) -> Path:
    """Pictures of the demo's scene, each with a sketch as its source, in a FlowInOne tar."""
    tar = cache_dir("demo") / f"v{demo.REVISION}-{shape.height}x{shape.width}" / "sketches.tar"
    if not tar.exists():
        pictures = demo.draw_demo(replace(shape, frames=4, fps=0.6))
        with atomic(tar) as scratch, ShardWriter(scratch) as writer:
            for number, picture in enumerate(pictures):
                writer.add(f"sketch-{number}", "in.png", encode_png(demo.sketch(picture)))
                writer.add(f"sketch-{number}", "out.png", encode_png(picture))
    return tar


def _remote(url: str, pattern: str) -> list[File]:
    try:
        shards = remote_shards(url)
    except FileNotFoundError:
        raise missing(url, pattern) from None
    if not shards:
        raise UserError(
            f"{url} matches no tar or TFRecord file: check the path. Remote data must be in "
            "shards, which `videodit pack` makes"
        )
    return shards
