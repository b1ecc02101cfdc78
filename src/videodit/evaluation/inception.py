"""The Inception network of FID, run straight from its weights, whose shapes give its layers."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.core.errors import UserError

# A branch is its convolutions in turn. `!` halves the size, and `a+b` are two side by side.
_SMALL = ["1x1", "5x5_1 5x5_2", "3x3dbl_1 3x3dbl_2 3x3dbl_3", "mean _pool"]
_FACTORED = ["1x1", "7x7_1 7x7_2 7x7_3", " ".join(f"7x7dbl_{n}" for n in range(1, 6)), "mean _pool"]
_WIDE = ["1x1", "3x3_1 3x3_2a+3x3_2b", "3x3dbl_1 3x3dbl_2 3x3dbl_3a+3x3dbl_3b"]
_BLOCKS = {
    **dict.fromkeys(["5b", "5c", "5d"], _SMALL),
    "6a": ["3x3!", "3x3dbl_1 3x3dbl_2 3x3dbl_3!", "max!"],
    **dict.fromkeys(["6b", "6c", "6d", "6e"], _FACTORED),
    "7a": ["3x3_1 3x3_2!", "7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4!", "max!"],
    "7b": [*_WIDE, "mean _pool"],
    "7c": [*_WIDE, "max _pool"],  # as in TensorFlow's graph, on which all published scores rest
}
_CLASSES = 1008


class Inception:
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
        """[N, 3, H, W] in [0, 1] to [N, 2048]."""
        x = 2 * F.interpolate(pictures, (299, 299), mode="bilinear") - 1
        x = self._unit("Conv2d_2a_3x3", self._unit("Conv2d_1a_3x3", x, stride=2), same=False)
        x = F.max_pool2d(self._unit("Conv2d_2b_3x3", x), 3, 2)
        x = self._unit("Conv2d_4a_3x3", self._unit("Conv2d_3b_1x1", x), same=False)
        x = F.max_pool2d(x, 3, 2)
        for block, branches in _BLOCKS.items():
            x = torch.cat([self._branch(f"Mixed_{block}.branch", b, x) for b in branches], dim=1)
        return x.mean(dim=(2, 3))

    def _branch(self, prefix: str, layers: str, x: Tensor) -> Tensor:
        for layer in layers.split():
            name, stride = layer.rstrip("!"), 1 + layer.endswith("!")
            if name == "mean":
                x = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
            elif name == "max":
                x = F.max_pool2d(x, 3, stride, int(stride == 1))
            else:
                x = torch.cat([self._unit(prefix + n, x, stride) for n in name.split("+")], dim=1)
        return x

    def _unit(self, name: str, x: Tensor, stride: int = 1, same: bool = True) -> Tensor:
        padding = "same" if same and stride == 1 else "valid"
        x = F.conv2d(x, self._weights[f"{name}.conv.weight"], None, stride, padding)
        keys = ("running_mean", "running_var", "weight", "bias")
        mean, variance, gain, bias = (self._weights[f"{name}.bn.{key}"] for key in keys)
        return F.batch_norm(x, mean, variance, gain, bias, eps=1e-3).relu()
