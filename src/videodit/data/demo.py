"""The demo's dataset: what `media/demo.py` draws, written to the cache as ordinary files."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from videodit.core.cache import cached_file
from videodit.core.shapes import ClipShape
from videodit.core.storage import atomic, cache_dir, write_text
from videodit.data.shards.writer import ShardWriter
from videodit.media import demo
from videodit.media.write import encode_png, write_mp4


def demo_video(shape: ClipShape, with_sound: bool = False, count: int = 1) -> Path:
    """Return the demo's clip as an mp4 with its caption beside it, or a folder of `count` clips."""
    name = f"v{demo.REVISION}-{shape.frames}x{shape.height}x{shape.width}-{shape.fps:g}fps"
    if with_sound:
        name += "-sound"
    if count > 1:
        name += f"-{count}"
    folder = cache_dir("demo") / name
    draw = cache(partial(demo.draw_demo, shape))

    def write_video(number: int, path: Path) -> None:
        sound = demo.play_demo(shape.seconds) if with_sound else None
        write_mp4(path, demo.variation(draw(), number), shape.fps, sound=sound)

    for number in range(count):
        video = folder / f"balloon{number or ''}.mp4"
        cached_file(video.with_suffix(".txt"), partial(write_text, text=demo.CAPTION))
        cached_file(video, partial(write_video, number))
    return folder if count > 1 else video


def demo_pairs(shape: ClipShape) -> Path:
    """Return a FlowInOne tar of pictures of the demo's scene, each with a sketch as its source."""

    def write(tar: Path) -> None:
        pictures = demo.draw_demo(replace(shape, frames=4, fps=0.6))
        with atomic(tar) as scratch, ShardWriter(scratch) as writer:
            for number, picture in enumerate(pictures):
                writer.add(f"sketch-{number}", "in.png", encode_png(demo.sketch(picture)))
                writer.add(f"sketch-{number}", "out.png", encode_png(picture))

    folder = cache_dir("demo") / f"v{demo.REVISION}-{shape.height}x{shape.width}"
    return cached_file(folder / "sketches.tar", write)
