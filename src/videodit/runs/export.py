"""Writing an export, from a live run or from any strategy's checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from videodit.assembly import outline
from videodit.config.specs import Config
from videodit.core.pieces import join
from videodit.core.tensor_files import check_finite, save_tensors
from videodit.export.diffusers import config_of, write_model
from videodit.methods.method import STUDENT
from videodit.models.family import Weights
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.record import IN_EXPORT, Record
from videodit.runs.store import Store


def write_export(
    out: Store,
    record: Record,
    weights: Callable[[str], Weights],
    recipe_state: Callable[[str], Weights],
) -> None:
    """Both functions take an expert's name."""
    with out.replacing(IN_EXPORT) as folder:
        for expert, config in record.models.items():
            write_model(folder / expert, config, _checked(weights(expert), record.step))
            if state := list(recipe_state(expert)):
                save_tensors(folder / f"{expert}.recipe.safetensors", state)
        (folder / IN_EXPORT).write_bytes(record.dumps())


def export_checkpoint(location: str, out: Store, *, averaged: bool = True) -> Checkpoint:
    """In one process, a tensor at a time. `averaged` takes the weights' EMA if the run kept one."""
    checkpoint = Checkpoint.required(location)
    checkpoint = replace(checkpoint, record=_with_models(checkpoint.record))
    write_export(
        out,
        checkpoint.record,
        lambda expert: join(checkpoint.served_weights(expert, averaged)),
        lambda expert: join(checkpoint.read(f"{STUDENT}/{expert}.recipe")),
    )
    return checkpoint


def _with_models(record: Record) -> Record:
    """Version 1 did not store these, so they are worked out from its config."""
    if record.models:
        return record
    config = Config.model_validate(record.config)
    experts = {e: outline(config.model, config.precision, e) for e in config.model.experts()}
    return replace(
        record,
        models={name: config_of(model) for name, (model, _) in experts.items()},
        quantized_layers={name: list(prepared) for name, (_, prepared) in experts.items()},
    )


def _checked(weights: Iterable[tuple[str, Tensor]], step: int) -> Iterator[tuple[str, Tensor]]:
    for named in weights:
        check_finite([named], step)
        yield named
