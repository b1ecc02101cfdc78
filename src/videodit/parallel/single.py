"""One process on one device, with gradient accumulation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.core.errors import UserError
from videodit.parallel.plan import Plan


class SingleDevice(Plan):
    def world_size(self, devices: int, num_nodes: int) -> int:
        if devices != 1 or num_nodes != 1:
            raise UserError(
                "strategy=single runs on one device: use trainer.devices=1 trainer.num_nodes=1"
            )
        return 1

    def slots(self, global_batch_size: int) -> Sequence[int]:
        return range(global_batch_size)

    def shard(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        # `to_empty` would also wipe the buffers, which no weights file refills.
        for module in model.modules():
            for name, meta in module.named_parameters(recurse=False):
                storage = torch.empty(meta.shape, dtype=torch.float32, device=device)
                setattr(module, name, nn.Parameter(storage, meta.requires_grad))
        model.to(device)

    def load(self, model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
        unfilled = model.state_dict()
        for name, tensor in weights:
            if name not in unfilled or unfilled[name].shape != tensor.shape:
                raise UserError(
                    f"the weights hold {name} of shape {tuple(tensor.shape)}, which the model's "
                    "config has no place for: check that both come from one model"
                )
            unfilled.pop(name).copy_(tensor)
        if unfilled:
            raise UserError(
                f"the weights lack {len(unfilled)} of the model's tensors, such as "
                f"{next(iter(unfilled))}: check that they are complete"
            )

    def gather(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor.cpu()) for name, tensor in model.state_dict().items())

    def load_optimizer(
        self, model: nn.Module, optimizer: Optimizer, state: Iterable[tuple[str, Tensor]]
    ) -> None:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        numbers = {parameter: number for number, parameter in enumerate(parameters)}
        fields: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state:
            name, _, field = key.rpartition(".")
            fields[numbers[model.get_parameter(name)]][field] = tensor.clone()  # out of the file
        optimizer.load_state_dict(optimizer.state_dict() | {"state": fields})

    def gather_optimizer(
        self, model: nn.Module, optimizer: Optimizer
    ) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in model.named_parameters():
            for field, tensor in optimizer.state.get(parameter, {}).items():
                yield f"{name}.{field}", tensor.cpu()

    def accumulate(self, losses: Iterable[Tensor], count: int) -> Tensor:
        shares = []
        for loss in losses:
            share = loss / count
            share.backward()
            shares.append(share.detach())
        return torch.stack(shares).sum()

    def clip(self, model: nn.Module, max_norm: float) -> tuple[Tensor, Tensor]:
        parameters = list(model.parameters())
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        largest = _largest_magnitude(gradients)
        if max_norm:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach=True)
        return norm, largest

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()
        optimizer.zero_grad()


def _largest_magnitude(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return nn.utils.get_total_norm(tensors, torch.inf, foreach=True)
    # On the CPU the infinity norm is not vectorised, and would take a tenth of nano's step.
    return torch.stack([end for tensor in tensors for end in tensor.aminmax()]).abs().max()
