"""The report of `videodit quantize`: how many videos it takes, where it goes, and writing it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from videodit.cluster.world import World
from videodit.config.serving import classes_of
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.evaluation.candidates import Candidates, GivenModel, pairs
from videodit.evaluation.compare import CompareOptions, sample_candidates
from videodit.evaluation.report import PAGE, Report, write_report_in
from videodit.files.inventory import IN_REPORT, is_report
from videodit.files.store import ObjectStore, Store
from videodit.inference.model import ServedModel
from videodit.ptq.calibrate import dense_twin
from videodit.ptq.own_samples import MOST_HELD_OUT
from videodit.ptq.work_folder import beside
from videodit.quant.calibration.finished import FinishedParts
from videodit.quant.recipe import LinearRecipe
from videodit.runs.saved import SavedModel

_PASSES, _SEEDS = 1000, 3
"""The most forward passes and seeds that a report takes by default."""


class ReportSize(NamedTuple):
    """How many prompts or clips and seeds each row samples, and what all the rows come to."""

    clips: int
    seeds: int
    videos: int
    passes: int

    @classmethod
    def of(
        cls,
        config: Config,
        recipe: LinearRecipe,
        prompts: int = MOST_HELD_OUT,
        seeds: int | None = None,
    ) -> "ReportSize":
        """Take `seeds` of each held-out prompt or, with none, of each of validation's clips.

        Without `seeds`, take what the budget allows, and at least one video for each row.
        """
        sampler, clips = config.validation, prompts or config.validation.clips
        rows = 3 + (not recipe.is_yardstick) + pairs(config.model, recipe, sampler)
        each = sampler.steps * (2 if sampler.is_guided else 1)
        each += 0 if prompts else len(sampler.timesteps) + len(config.model.experts())  # the loss
        if seeds is None:
            most = max(1, _PASSES // (rows * each))
            # Prompts differ more than seeds do, but on clips the interval is over the seeds.
            seeds = min(_SEEDS, max(1, most // prompts) if prompts else most)
            clips = min(clips, most // seeds)
        return cls(clips, seeds, rows * clips * seeds, rows * clips * seeds * each)


def report_on(
    model: ServedModel,
    out: Store,
    exported: Store,
    prompts: Sequence[str],
    size: ReportSize,
    force: bool,
    world: World,
    finished: FinishedParts,
) -> Report:
    """Compare what `out` has `exported` with the dense model, rounding and FP8, on all ranks."""
    place = report_folder(out)
    options = CompareOptions(
        seeds=size.seeds,
        prompts=tuple(prompts[: size.clips]),
        offload=model.offloads,
        accelerator=model.accelerator,
    )

    def open_export() -> SavedModel:
        saved = SavedModel.open(exported.location, classes=classes_of(model.config))
        # A launch that only finishes the report may have been told to save memory.
        own = model.config.validation.model_dump(include={"tiled_decoding", "judge"})
        own["clips"] = size.clips
        sampler = saved.config.validation.model_copy(update=own)
        return replace(saved, config=saved.config.model_copy(update={"validation": sampler}))

    def write() -> Report:
        writing = place.replacing(IN_REPORT, lambda: check_report_folder(out, force))
        with writing as folder, signals.interrupting():
            return Report(place.path_or_url, write_report_in(folder, sampled))

    try:
        calibrated = GivenModel(world.on_rank_zero(open_export))
        dense = GivenModel(dense_twin(model.saved), model.adapters)
        candidates = Candidates.of_quantized(dense, [calibrated])
        sampled = sample_candidates(candidates, Path(), options, world, finished)  # it packs no run
        return world.on_rank_zero(write)
    except EXPECTED as error:
        raise RunError(
            f"{out} is written, but its report is not: {error}\nThe same command tries the "
            "report again, and --seeds=0 does without."
        ) from None


def report_folder(out: Store) -> Store:
    """Return where the report on `out` goes. It shows prompts and clips, so it is never inside."""
    name = f"{out.name.removesuffix('.safetensors')}-report"
    if isinstance(out, ObjectStore) and "/" in out.location.partition("://")[2]:
        return out.parent / name
    return Store.at(beside(out, name))


def check_report_folder(out: Store, force: bool) -> None:
    place = report_folder(out)
    if not place.is_empty() and not (force and _is_report(place)):
        fix = "add --force" if _is_report(place) else "add --seeds=0"
        raise UserError(f"{place}, where the report goes, is not empty: move it away, or {fix}")


def remove_report(out: Store) -> None:
    """Delete any report on an export that has been replaced."""
    if _is_report(place := report_folder(out)):
        place.delete([IN_REPORT, PAGE])


def _is_report(place: Store) -> bool:
    if isinstance(place, ObjectStore):
        return place.size(IN_REPORT) is not None
    return is_report(Path(place.location))
