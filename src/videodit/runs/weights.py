"""The one place where a model's base weights, trained weights, EMA and LoRA are put together.

The *base* is what a run starts from: the pretrained or `init_from` weights, with any
`adapter.merge` files added. A checkpoint holds only what trains, so a LoRA run's base, and an
expert that did not train, are read again from where they came.

`served_weights` goes to sampling and to every export, with the EMA chosen and the LoRA merged in.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from videodit.config.specs import Config
from videodit.core.chunks import Lazy, LazyChunk, as_chunks, lazily
from videodit.core.errors import UserError
from videodit.files.checksums import digest_of
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import DIFFERENCE
from videodit.lora.layer import DOWN, UP, merge, pack, unpack
from videodit.methods.method import STUDENT
from videodit.models.adapters import (
    with_merged_files,
)
from videodit.models.family import Family
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.lineage import has_random_base
from videodit.runs.record import Record


class Experts(Protocol):
    """Saved weights of some of a family's experts, such as those that `init_from` names."""

    def has(self, expert: str) -> bool: ...

    def read(self, expert: str) -> Iterator[LazyChunk]: ...


@dataclass(frozen=True)
class BaseWeights:
    """The weights that a run starts from."""

    family: Family
    seed: int
    merged_files: tuple[AdapterFile, ...]
    init_from: Experts | None

    @classmethod
    def of(cls, config: Config, init_from: Experts | None) -> "BaseWeights":
        return cls(config.model, config.seed, config.adapter.merge, init_from)

    def read(self, expert: str) -> Iterable[LazyChunk]:
        """Read an expert from `init_from` or, if that run did not train it, from the family."""
        if self.init_from is not None and self.init_from.has(expert):
            weights = self.init_from.read(expert)
        else:
            weights = as_chunks(self.family.initial_weights(expert, self.seed))
        return with_merged_files(weights, self.merged_files, self.family, expert)


def trained_tensors(checkpoint: Checkpoint, expert: str, *, ema: bool) -> Lazy[Tensor]:
    """Return what a checkpoint holds of a student's expert, which is nothing if it did not train.

    With `ema`, each tensor that has an EMA is replaced by it.
    """
    part = f"{STUDENT}/{expert}"
    tensors = dict(lazily(checkpoint.read(part)))
    if ema:
        tensors.update(lazily(checkpoint.read(f"{part}.ema")))
    return tensors


def served_weights(
    base: BaseWeights, trained: Lazy[Tensor], record: Record, expert: str
) -> Lazy[Tensor]:
    """Return an expert as an ordinary model's parameters: `trained` over `base`, LoRA merged in.

    `trained` comes from `trained_tensors`, or from the ranks of a running job. Only the LoRA
    factors are read here. A quantized layer's weight is the very one that training quantized.
    """
    if not trained:
        return lazily(base.read(expert))
    tensors = dict(trained)
    if expert in record.base_digests:  # it trained a LoRA, and so left its base out
        checked = check_digest(base.read(expert), dict(record.base_digests), expert)
        tensors = {**lazily(checked), **trained}
    factors = {name: tensors.pop(name)() for name in trained if is_factor(name)}
    quantized = set(record.quantized_layers.get(expert, ()))
    rounded = set(record.rounded_layers.get(expert, ()))

    def read(name: str) -> Tensor:
        tensor, layer = tensors[name](), name.removesuffix(".weight")
        if layer in rounded:  # the LoRA trained beside a rounded base
            tensor = unpack(*pack(tensor, record.config["adapter"]["base"]))
        if layer + DOWN in factors:
            down, up = factors[layer + DOWN], factors[layer + UP]
            tensor = merge(tensor, down, up, _lora_scale(record), quantized=layer in quantized)
        return tensor.float()

    return {name: partial(read, name) for name in sorted(tensors)}


def lora_factors(
    trained: Lazy[Tensor],
    record: Record,
    family: Family,
    read_base: Callable[[], Iterable[LazyChunk]],
) -> dict[str, Tensor]:
    """Return all that an adapter's file holds, which is nothing unless `trained` has a LoRA.

    The scale is multiplied into B, so a reader that takes alpha to be the rank is right. A weight
    that trained whole beside the LoRA comes as its difference from the base, unless that is random.
    """
    factors = {name: read() for name, read in trained.items() if is_factor(name)}
    factors = {n: t * _lora_scale(record) if n.endswith(UP) else t for n, t in factors.items()}
    whole = [name for name in trained if name not in factors]
    if factors and whole and not has_random_base(record, family):
        base = lazily(read_base())
        factors |= {n + DIFFERENCE: trained[n]().float() - base[n]().float() for n in whole}
    return factors


def check_digest(
    base: Iterable[LazyChunk], digests: dict[str, str], key: str
) -> Iterator[LazyChunk]:
    """Pass a base through, then record its digest under `key`, or compare it with the one there.

    `key` is the expert for the student, and `ROLE/EXPERT` for another role.
    """
    corners = {}
    for chunk in base:
        if chunk.region.is_first:  # training moves every weight, so one of each tells bases apart
            corners[chunk.region.name] = chunk.read(slice(1))[0, 0].bfloat16().item()
        yield chunk
    digest = digest_of(sorted(corners.items()))
    if digests.setdefault(key, digest) == digest:
        return
    if "/" in key:
        raise UserError(
            f"the frozen weights of {key} are not those that this run began with: put back what "
            "its model, init_from and adapter.merge named then"
        )
    raise UserError(
        f"the weights of {key} are not those that this run's adapter was trained on: put back "
        "what model.pretrained and adapter.merge named when it began"
    )


def is_factor(name: str) -> bool:
    return name.endswith((DOWN, UP))


def _lora_scale(record: Record) -> float:
    lora = record.config["adapter"]
    return (lora["alpha"] or lora["rank"]) / lora["rank"]
