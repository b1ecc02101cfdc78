"""A denoiser and its samples, outside any run."""

import torch

import videodit
from videodit.assembly import assemble
from videodit.core.device import Compute
from videodit.parallel.mesh import Mesh
from videodit.runs.saved import SavedModel
from videodit.runs.weights import BaseWeights
from videodit.training.datamodule import VideoDataModule

FP32 = Compute(torch.device("cpu"), torch.float32)


def denoiser(*overrides):
    config = videodit.compose(overrides)
    initial = config.init_from and SavedModel.for_run(config)
    return assemble(
        config.model, config.precision, config.strategy, FP32, Mesh(),
        experts=dict.fromkeys(config.model.experts(), config.trainable),
        weights=BaseWeights.of(config, initial).read,
    )  # fmt: skip


def first_clips(count, *overrides):
    """Each as it is read, and as it is encoded."""
    return list(
        VideoDataModule(videodit.compose(overrides), FP32, Mesh()).validation_set.clips(count)
    )
