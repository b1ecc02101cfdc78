"""The Inception network of FID, run straight from its weights, whose shapes give its layers."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.errors import UserError

_CLASSES = 1008


class Inception:
    """FID's Inception v3, from the weights of pytorch-fid."""

    def __init__(self, weights: Mapping[str, Tensor], file: str, device: torch.device) -> None:
        if (
            len(weights.get("fc.weight", ())) != _CLASSES
            or "Mixed_7c.branch1x1.bn.bias" not in weights
        ):
            raise UserError(
                f"{file} is not the Inception of FID, which has {_CLASSES} classes: use "
                "pytorch-fid's pt_inception-2015-12-05-6726825d.pth"
            )
        self._weights = {name: tensor.to(device, torch.float32) for name, tensor in weights.items()}

    def __call__(self, pictures: Tensor) -> Tensor:
        """Turn pictures [N, 3, H, W] in [0, 1] into features [N, 2048]."""
        x = 2 * F.interpolate(pictures, (299, 299), mode="bilinear") - 1
        x = self._unit("Conv2d_2a_3x3", self._unit("Conv2d_1a_3x3", x, stride=2), same=False)
        x = F.max_pool2d(self._unit("Conv2d_2b_3x3", x), 3, 2)
        x = self._unit("Conv2d_4a_3x3", self._unit("Conv2d_3b_1x1", x), same=False)
        x = F.max_pool2d(x, 3, 2)
        for block in ("5b", "5c", "5d"):
            x = self._small_block(block, x)
        x = self._reduction("6a", x, ["3x3"], ["3x3dbl_1", "3x3dbl_2", "3x3dbl_3"])
        for block in ("6b", "6c", "6d", "6e"):
            x = self._factored_block(block, x)
        x = self._reduction("7a", x, ["3x3_1", "3x3_2"], [f"7x7x3_{n}" for n in range(1, 5)])
        x = self._wide_block("7b", x, _average_pool(x))
        # A max pool, as in TensorFlow's graph, on which all published scores rest.
        x = self._wide_block("7c", x, F.max_pool2d(x, 3, 1, 1))
        return x.mean(dim=(2, 3))

    def _small_block(self, block: str, x: Tensor) -> Tensor:
        branches = [
            self._branch(block, x, ["1x1"]),
            self._branch(block, x, ["5x5_1", "5x5_2"]),
            self._branch(block, x, ["3x3dbl_1", "3x3dbl_2", "3x3dbl_3"]),
            self._branch(block, _average_pool(x), ["_pool"]),
        ]
        return torch.cat(branches, dim=1)

    def _factored_block(self, block: str, x: Tensor) -> Tensor:
        branches = [
            self._branch(block, x, ["1x1"]),
            self._branch(block, x, ["7x7_1", "7x7_2", "7x7_3"]),
            self._branch(block, x, [f"7x7dbl_{n}" for n in range(1, 6)]),
            self._branch(block, _average_pool(x), ["_pool"]),
        ]
        return torch.cat(branches, dim=1)

    def _wide_block(self, block: str, x: Tensor, pooled: Tensor) -> Tensor:
        single = self._branch(block, x, ["3x3_1"])
        double = self._branch(block, x, ["3x3dbl_1", "3x3dbl_2"])
        branches = [
            self._branch(block, x, ["1x1"]),
            self._branch(block, single, ["3x3_2a"]),
            self._branch(block, single, ["3x3_2b"]),
            self._branch(block, double, ["3x3dbl_3a"]),
            self._branch(block, double, ["3x3dbl_3b"]),
            self._branch(block, pooled, ["_pool"]),
        ]
        return torch.cat(branches, dim=1)

    def _reduction(self, block: str, x: Tensor, *branches: list[str]) -> Tensor:
        """Halve the size, by each branch of convolutions and by a max pool."""
        halved = [self._branch(block, x, layers, last_stride=2) for layers in branches]
        return torch.cat([*halved, F.max_pool2d(x, 3, 2)], dim=1)

    def _branch(self, block: str, x: Tensor, layers: list[str], last_stride: int = 1) -> Tensor:
        for layer in layers[:-1]:
            x = self._unit(f"Mixed_{block}.branch{layer}", x)
        return self._unit(f"Mixed_{block}.branch{layers[-1]}", x, last_stride)

    def _unit(self, name: str, x: Tensor, stride: int = 1, same: bool = True) -> Tensor:
        """Apply one convolution, with its batch norm and ReLU."""
        padding = "same" if same and stride == 1 else "valid"
        x = F.conv2d(x, self._weights[f"{name}.conv.weight"], None, stride, padding)
        keys = ("running_mean", "running_var", "weight", "bias")
        mean, variance, gain, bias = (self._weights[f"{name}.bn.{key}"] for key in keys)
        return F.batch_norm(x, mean, variance, gain, bias, eps=1e-3).relu()


def _average_pool(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
