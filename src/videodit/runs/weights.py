"""Where a run's weights come from, and a run's weights as an ordinary model's.

A LoRA run's checkpoints hold only what trains. The rest is its *base*: the pretrained or
`init_from` weights, with any `adapter.merge` in them.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from videodit.config.specs import Config
from videodit.core.digest import digest_of
from videodit.core.errors import UserError
from videodit.core.pieces import Stored, as_stored, join, overlay
from videodit.lora import LoRA
from videodit.lora.layer import DOWN, UP, merge
from videodit.lora.packed_base import pack, unpack
from videodit.methods.method import STUDENT
from videodit.models.adapters import with_merged_files
from videodit.models.family import Weights
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.piece_files import open_folder
from videodit.runs.record import IN_EXPORT, Record
from videodit.runs.store import Store

BASE = "base"
"""In a run's folder: its copy of the `init_from` weights that its checkpoints leave out."""


@dataclass(frozen=True)
class InitialWeights:
    """What `init_from` names: a checkpoint, or else an export."""

    source: Checkpoint | Store
    record: Record

    @classmethod
    def find(cls, location: str) -> "InitialWeights":
        if checkpoint := Checkpoint.find(location):
            return cls(checkpoint, checkpoint.record)
        for folder in (Store.at(location), Store.at(location) / "export"):
            if record := Record.load(folder, IN_EXPORT):
                return cls(folder, record)
        raise UserError(
            f"init_from={location} is no run, checkpoint or export of videodit's: check the path, "
            "or use model.pretrained for a diffusers pipeline"
        )

    def base(self) -> "InitialWeights | None":
        """That of the run that made it, whose folder may have moved since."""
        if self.record.base is None:
            return None
        inside = self.source.folder if isinstance(self.source, Checkpoint) else self.source
        run = inside.location.rsplit("/", 2 if isinstance(self.source, Checkpoint) else 1)[0]
        for folder in (Store.at(run) / BASE, Store.at(self.record.base)):
            if record := Record.load(folder, IN_EXPORT):
                return InitialWeights(folder, record)
        raise UserError(f"{inside} needs the frozen weights in {self.record.base}: put them back")

    def has(self, expert: str) -> bool:
        return self._has_own(expert) or bool((base := self.base()) and base.has(expert))

    def read(self, expert: str) -> Iterator[Stored]:
        if not self._has_own(expert) and (base := self.base()):
            yield from base.read(expert)
        elif isinstance(self.source, Checkpoint):
            yield from whole_model(self.source, expert, averaged=False)
        else:
            yield from open_folder(self.source / expert)

    def or_base(self, config: Config, expert: str) -> Iterable[Stored]:
        """`config` is that of the run that made it."""
        return (
            self.read(expert)
            if self._has_own(expert)
            else base_weights(config, self.base(), expert)
        )

    def check(self, config: Config) -> None:
        if self.record.layout != "diffusers":
            raise UserError(f"init_from={config.init_from} has no weights to train: use its run")
        if not any(map(self.has, config.model.experts())):
            raise UserError(f"init_from={config.init_from} has none of this model's experts")
        before, lora = self.record.config.get("adapter", {}), config.tuning.lora
        merged = {file["path"] for key in ("merge", "init_from") for file in before.get(key, ())}
        for file in config.adapter.merge + (lora.init_from if lora else ()):
            if file.path in merged:
                raise UserError(
                    f"the weights of init_from hold {file.path} already: remove it from `adapter`"
                )

    def _has_own(self, expert: str) -> bool:
        if isinstance(self.source, Checkpoint):
            return self.source.has(f"{STUDENT}/{expert}")
        return bool((self.source / expert).names())


def base_weights(config: Config, initial: InitialWeights | None, expert: str) -> Iterable[Stored]:
    """An expert that the run of `init_from` did not train comes from the model."""
    if initial is not None and initial.has(expert):
        weights = initial.read(expert)
    else:
        weights = as_stored(config.model.initial_weights(expert, config.seed))
    return with_merged_files(weights, config.adapter.merge, config.model, expert)


def recognised(base: Iterable[Stored], digests: dict[str, str], expert: str) -> Iterator[Stored]:
    """Passes a base through, and then notes its digest, or compares it with the one noted.

    Another role's expert is named `ROLE/EXPERT`.
    """
    corners = {}
    for stored in base:
        if stored.region.is_first:  # training moves every weight, so one of each tells bases apart
            corners[stored.region.name] = stored.read(slice(1))[0, 0].bfloat16().item()
        yield stored
    digest = digest_of(sorted(corners.items()))
    if digests.setdefault(expert, digest) != digest:
        raise UserError(
            f"the weights of {expert} are not those that this run's adapter was trained on: put "
            "back what model.pretrained and adapter.merge named when it began"
            if "/" not in expert
            else f"the frozen weights of {expert} are not those that this run began with: put "
            "back what its model, init_from and adapter.merge named then"
        )


def whole_model(checkpoint: Checkpoint, expert: str, averaged: bool = True) -> Iterable[Stored]:
    """The student's weights, or their average if the run kept one, with its adapter merged."""
    weights, factors = split_adapter(checkpoint, expert, averaged)
    if not factors:
        return weights
    return as_stored(merged(join(weights), factors, checkpoint.record, expert))


def split_adapter(
    checkpoint: Checkpoint, expert: str, averaged: bool
) -> tuple[Iterable[Stored], dict[str, Tensor]]:
    """All but the factors, and those."""
    record, own = checkpoint.record, list(checkpoint.served_weights(expert, averaged))
    if expert not in record.base_digests:
        return own, {}
    config = Config.model_validate(record.config)
    base = base_weights(config, InitialWeights(checkpoint, record).base(), expert)
    others = [stored for stored in own if not is_factor(stored.region.name)]
    factors = dict(join(stored for stored in own if is_factor(stored.region.name)))
    return overlay(recognised(base, dict(record.base_digests), expert), others), factors


def is_factor(name: str) -> bool:
    return name.endswith((DOWN, UP))


def adapter_scale(record: Record) -> float:
    return LoRA.model_validate(record.config["adapter"]).scale


def folded(factors: Mapping[str, Tensor], record: Record) -> dict[str, Tensor]:
    """With the scale in B, a reader that takes alpha for the rank is right."""
    return {n: t * adapter_scale(record) if n.endswith(UP) else t for n, t in factors.items()}


def merged(weights: Weights, factors: Mapping[str, Tensor], record: Record, expert: str) -> Weights:
    """A quantized layer's weight comes out as the very one that its forward pass quantized."""
    quantized = set(record.quantized_layers.get(expert, ()))
    rounded = set(record.rounded_layers.get(expert, ()))
    for name, tensor in weights:
        if (layer := name.removesuffix(".weight")) in rounded:
            tensor = unpack(*pack(tensor, record.config["adapter"]["base"]))
        if layer + DOWN in factors:
            down, up, scale = factors[layer + DOWN], factors[layer + UP], adapter_scale(record)
            tensor = merge(tensor, down, up, scale, quantized=layer in quantized)
        yield name, tensor.float()
