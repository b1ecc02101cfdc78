"""`videodit.samples`: a run's data as the model sees it, to look at in a notebook."""

from videodit.config.specs import Config
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.data.open import Split, open_source, patterns_of
from videodit.data.samples import Samples, Viewer
from videodit.models.repository import without_downloads


def samples(config: Config, split: Split = "train") -> Samples:
    """Return the samples of `data.train` or, for `split="val"`, of `data.val`.

    Each has its file's `name`, its `caption`, its `pixels` as uint8 [frames, height, width, 3], and
    its `extras`, such as `mask.0`, as the model sees them. `skips()` names what is left out.
    """
    if not isinstance(config, Config) or split not in ("train", "val"):
        raise UserError('samples takes a config from videodit.compose, and "train" or "val"')
    settings = config.data_settings
    compute = Compute.resolve(config.trainer.accelerator, config.precision.compute_dtype)
    with without_downloads():
        numbers = range(len(patterns_of(settings, split)))
        sources = [open_source(settings, split, number, max_skip_share=1) for number in numbers]
    return Samples(sources, split, Viewer(settings, compute))
