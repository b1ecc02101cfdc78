"""The Fréchet distance between two sets of pictures: FID, or the same on DINOv2's features."""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.config.validation import ValidationSpec
from videodit.core.errors import UserError
from videodit.core.imports import quiet_import
from videodit.files.atomic import atomic
from videodit.models.parts import SavedPart
from videodit.models.repository import Repository
from videodit.models.weight_files import read_weights

_CLASSES = 1008
_AT_ONCE = 16


class Frechet:
    """Scores samples by the Fréchet distance of their features from reference statistics."""

    def __init__(self, network: str, statistics: Path, device: torch.device) -> None:
        self.features = Features("validation.fid_network", network, device)
        self._reference = Statistics.load(statistics, self.features.width)

    def score(self, features: list[Tensor]) -> dict[str, float]:
        moments = Moments(self.features.width)
        for each in features:
            moments.add(each)
        return {self.features.metric: self._reference.distance(moments.statistics())}


def validation_frechet(settings: ValidationSpec, device: torch.device) -> Frechet | None:
    """Load the network and statistics that the `validation` section names, if it names any."""
    if settings.fid_network is None or settings.fid_statistics is None:
        return None
    return Frechet(settings.fid_network, Path(settings.fid_statistics), device)


class Features:
    """The network that turns frames into features.

    `location` is a file of Inception's weights, or DINOv2's folder or Hub id.
    """

    def __init__(self, key: str, location: str, device: torch.device) -> None:
        repository, self._device = Repository(key, location), device
        self._network: Callable[[Tensor], Tensor]
        if repository.is_file:
            self.metric, self.width = "fid", 2048
            self._network = Inception(dict(read_weights([repository.file()])), location, device)
            return
        if (part := SavedPart(repository, "")).config().get("model_type") != "dinov2":
            raise repository.error(
                "is not a DINOv2 model: give one, or a file of Inception's weights"
            )
        with quiet_import():
            from transformers import Dinov2Model

        model = part.load(Dinov2Model, torch.float32).to(device)
        self.metric, self.width = "fd_dinov2", model.config.hidden_size
        self._network = lambda pictures: model(_for_dinov2(pictures)).pooler_output

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """Turn uint8 frames [T, H, W, 3] into features [T, width], on the CPU."""
        batches = (
            part.to(self._device).permute(0, 3, 1, 2) / 255 for part in pixels.split(_AT_ONCE)
        )
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return torch.cat([self._network(batch).cpu() for batch in batches])


class Moments:
    """Running sums of features, so that any number of pictures takes the same memory."""

    def __init__(self, width: int) -> None:
        self.count, self._sum = 0, torch.zeros(width, dtype=torch.float64)
        self._products = torch.zeros(width, width, dtype=torch.float64)

    def add(self, features: Tensor) -> None:
        rows = features.double()
        self.count += len(rows)
        self._sum += rows.sum(dim=0)
        self._products.addmm_(rows.T, rows)

    def statistics(self) -> "Statistics":
        mean = self._sum / self.count
        scatter = self._products - self.count * mean.outer(mean)
        return Statistics(mean, scatter / max(1, self.count - 1))


@dataclass(frozen=True)
class Statistics:
    """The mean and the unbiased covariance of some pictures' features, in fp64."""

    mu: Tensor
    sigma: Tensor

    @classmethod
    def load(cls, path: Path, width: int) -> "Statistics":
        try:
            with np.load(path, allow_pickle=False) as stored:
                mu, sigma = (torch.from_numpy(stored[key]).double() for key in ("mu", "sigma"))
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise UserError(
                f"{path} is not an .npz file with the arrays mu and sigma: `videodit statistics` "
                "makes one"
            ) from None
        if mu.shape != (width,) or sigma.shape != (width, width):
            raise UserError(
                f"{path} has mu of shape {list(mu.shape)}, and these features are {width} wide: "
                "use statistics from the same network"
            )
        if not (mu.isfinite().all() and sigma.isfinite().all()):
            raise UserError(f"{path} holds an inf or a NaN: compute it again")
        return cls(mu, sigma)

    def save(self, path: Path) -> None:
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, mu=self.mu.numpy(), sigma=self.sigma.numpy())

    def distance(self, other: "Statistics") -> float:
        """Return the Fréchet distance.

        It uses only symmetric matrices, so it is real and finite however few the pictures were.
        """
        values, vectors = torch.linalg.eigh(self.sigma)
        root = vectors * values.clamp(min=0).sqrt()
        shared = torch.linalg.eigvalsh(root.T @ other.sigma @ root).clamp(min=0).sqrt().sum()
        apart = (self.mu - other.mu).square().sum() + self.sigma.trace() + other.sigma.trace()
        return max(0.0, float(apart - 2 * shared))


def _for_dinov2(pictures: Tensor) -> Tensor:
    """Resize whole pictures to 224x224, and apply ImageNet's normalisation."""
    mean, std = pictures.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    resized = F.interpolate(pictures, (224, 224), mode="bicubic", antialias=True).clamp(0, 1)
    return (resized - mean) / std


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
