"""Which of a model's parameters train, and which of its layers get an adapter."""

import re
from dataclasses import dataclass

from torch import nn

from videodit.core.errors import UserError
from videodit.core.spec import listed_in
from videodit.lora import LoRA
from videodit.lora.layer import adapt
from videodit.models.family import Family


@dataclass(frozen=True)
class Trainable:
    """The settings that choose which parameters train. With the defaults, all of them do.

    `part` and `freeze` are regular expressions over the parameters' names.
    """

    lora: LoRA | None = None
    part: str | None = None
    freeze: str | None = None
    untrained_base: bool = False
    """Whether the base is random. The layers outside the blocks then train beside a LoRA."""

    def apply(self, family: Family, model: nn.Module) -> None:
        """Add any LoRA to `model`, and set each parameter's `requires_grad`."""
        parameters, idle = dict(model.named_parameters()), family.idle_part()
        in_use = [name for name in parameters if not (idle and re.search(idle, name))]
        free = set(_matching("task.trains", self.part or "", in_use))
        if self.freeze is not None:
            free -= set(_matching("optim.freeze", self.freeze, list(parameters)))
        if not free:
            raise UserError(f"optim.freeze={self.freeze} leaves nothing to train: narrow it")
        if self.lora is not None:
            free = self._adapt(self.lora, family, model, free)
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in free)

    def _adapt(self, lora: LoRA, family: Family, model: nn.Module, free: set[str]) -> set[str]:
        """Add the LoRA, and return the names of the parameters that train beside it."""
        inside = {module for block in family.blocks(model) for module in block.modules()}
        modules = dict(model.named_modules())
        linears = {
            name: module
            for name, module in modules.items()
            if module in inside and isinstance(module, nn.Linear) and f"{name}.weight" in free
        }
        targets = family.adapted_layers if lora.targets is None else lora.targets
        adapted = _matching("adapter.targets", targets, list(linears))
        for name in adapted:
            adapt(linears[name], lora.rank, lora.scale)
        others = sorted(free - {f"{name}.weight" for name in adapted})
        if lora.also_train is not None:
            return set(_matching("adapter.also_train", lora.also_train, others))
        outside = {name for name in others if modules[name.rpartition(".")[0]] not in inside}
        return outside if self.untrained_base else set()


def _matching(key: str, pattern: str, names: list[str]) -> list[str]:
    for entry in listed_in(pattern):
        if not any(re.search(entry, name) for name in names):
            examples = ", ".join(names[:: max(1, len(names) // 4)])
            raise UserError(
                f"{key}={entry} matches nothing that can train: the names are like {examples}"
            )
    return [name for name in names if re.search(pattern, name)]
