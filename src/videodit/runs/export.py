"""Writing an export, from a live run or from any strategy's checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from videodit.assembly import outline
from videodit.config.specs import Config
from videodit.core.pieces import join
from videodit.core.tensor_files import check_finite, save_tensors
from videodit.export.diffusers import config_of, write_model
from videodit.lora.files import write_adapter
from videodit.methods.method import STUDENT
from videodit.models.family import Weights
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.folder import RunFolder
from videodit.runs.record import IN_EXPORT, Record
from videodit.runs.resume import Start
from videodit.runs.store import Store
from videodit.runs.weights import BASE, adapter_scale, merged, split_adapter


def write_export(
    out: Store,
    record: Record,
    weights: Callable[[str], tuple[Weights, Mapping[str, Tensor]]],
    recipe_state: Callable[[str], Weights],
) -> None:
    """Both functions take an expert's name. The first gives its weights and its factors."""
    with out.replacing(IN_EXPORT) as folder:
        for expert, config in record.models.items():
            base, factors = weights(expert)
            write_model(
                folder / expert,
                config,
                _checked(merged(base, factors, record, expert), record.step),
            )
            if factors:
                write_adapter(
                    folder / _adapter_name(record, expert), factors, adapter_scale(record)
                )
            if state := list(recipe_state(expert)):
                save_tensors(folder / f"{expert}.recipe.safetensors", state)
        (folder / IN_EXPORT).write_bytes(record.dumps())


def export_checkpoint(location: str, out: Store, *, averaged: bool = True) -> Checkpoint:
    """In one process, a tensor at a time. `averaged` takes the weights' EMA if the run kept one."""
    checkpoint = Checkpoint.required(location)
    checkpoint = replace(checkpoint, record=_with_models(checkpoint.record))

    def weights(expert: str) -> tuple[Weights, Mapping[str, Tensor]]:
        base, factors = split_adapter(checkpoint, expert, averaged)
        return join(base), factors

    def recipe_state(expert: str) -> Weights:
        return join(checkpoint.read(f"{STUDENT}/{expert}.recipe"))

    write_export(out, checkpoint.record, weights, recipe_state)
    return checkpoint


def keep_base(folder: RunFolder, config: Config, start: Start) -> Start:
    """Copy the frozen weights of `init_from`, since their own run may replace or prune them."""
    family, initial, out = config.model, start.weights, folder.store / BASE
    saved = [] if config.tuning.lora else family.trained_experts()
    experts = [e for e in family.experts() if e not in saved and initial and initial.has(e)]
    if initial is None or not experts:
        return start
    if not (isinstance(initial.source, Store) and initial.source.is_same(out)):
        models = {expert: config_of(family.build(expert)) for expert in experts}
        record = replace(initial.record, models=models, base=None, base_digests={})
        write_export(out, record, lambda expert: (join(initial.read(expert)), {}), lambda _: ())
    return replace(start, base=out.location)


def _adapter_name(record: Record, expert: str) -> str:
    family = Config.model_validate(record.config).model
    label = f"_{family.expert_labels[expert]}" if len(family.experts()) > 1 else ""
    return f"adapter{label}.safetensors"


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
