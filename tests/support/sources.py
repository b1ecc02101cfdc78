"""Opening data as a run does."""

import videodit
from tests.support.runs import SMALL
from videodit.data.open import open_sources, open_stream
from videodit.data.reader import VISUAL_EXTRAS
from videodit.media.frames import View


def open_source(pattern, *overrides, split="train", base=SMALL):
    config = videodit.compose([*base, "validation.every=1", f"data.{split}={pattern}", *overrides])
    (source,) = open_sources(config.data_settings, split)
    return source


def read_all(source):
    return {sample.name: sample.read(View(), VISUAL_EXTRAS) for sample in source.samples()}


def captions(pattern, *overrides):
    return {name: clip.caption for name, clip in read_all(open_source(pattern, *overrides)).items()}


def reasons(source):
    return {skip.name: skip.reason for skip in source.skips()}


def stream(*overrides):
    config = videodit.compose([*SMALL, *overrides])
    return open_stream(config.data_settings, open_sources(config.data_settings, "train"))


def names(stream, steps, slots=(0,)):
    """Of each step's samples, without reading them."""
    return [
        stream.read_step(step, slots, lambda sample, view: sample.name).samples for step in steps
    ]
