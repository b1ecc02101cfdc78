"""One model of a pipeline, such as its VAE, wherever and in whichever layout it is stored."""

import json
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from videodit.core.device import Compute
from videodit.core.errors import UserError, first_line
from videodit.core.imports import quiet_import
from videodit.core.spec import flatten
from videodit.files.cache import cache_dir, cached_json
from videodit.files.checksums import digest_of, digest_of_file
from videodit.files.inventory import check_contents
from videodit.models.quantized_files import is_scale
from videodit.models.repository import Repository
from videodit.models.weight_files import read_shapes, read_weights

_CPU = torch.device("cpu")

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Regular expressions with their replacements, applied in turn."""
Shapes = dict[str, tuple[int, ...]]


class Part(ABC):
    """One model of a pipeline, in any layout on disk or on the Hub.

    Whatever the layout, its config and its tensors' names come out as diffusers' or transformers'.
    """

    def __init__(self, repository: Repository, folder: str) -> None:
        self.repository, self.folder = repository, folder

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Return the config from which diffusers or transformers builds the model."""

    @abstractmethod
    def files(self) -> list[Path]:
        """Return its weight files, downloaded if need be and each checked to be whole."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield its named tensors, each read from disk only when it is used."""
        return read_weights(self.files())

    def owns(self, name: str) -> bool:
        """Return whether a stored tensor is this part's, in a file that holds other models too."""
        return True

    def check_files(self) -> None:
        """Raise UserError if a local file is missing. Hub files are checked as they arrive."""
        if self.repository.is_local:
            self.files()

    def check_still(self, released: dict[str, Any]) -> None:
        """Refuse a config on the Hub that is no longer the built-in one."""
        stored = self.config()
        for key, value in released.items():
            if stored.get(key, value) != value:
                raise self.repository.error(
                    f"now has {key}={stored[key]} in {self.folder or 'its config'}, where it was "
                    f"released with {value}: add model.revision=main to use the Hub's settings"
                )

    def digest(self, *more: Path) -> str:
        """Return a digest of its config, its weights and any `more` files."""
        # Keys such as _name_or_path and transformers_version say only who saved it.
        config = self.config().items()
        settings = {k: v for k, v in config if k[0] != "_" and not k.endswith("_version")}
        files = [*map(self._digest_of, self.files()), *map(digest_once, more)]
        return digest_of(json.dumps(settings, sort_keys=True), files)

    def load(self, model_class: Any, dtype: torch.dtype | None, device: torch.device = _CPU) -> Any:
        """Load it as a frozen `model_class`. A `dtype` of None keeps the stored one.

        Each tensor goes straight to `device`, so the host never holds the whole of a GPU's model.
        """
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            if hasattr(model_class, "config_class"):  # transformers'
                model = model_class(model_class.config_class(**self.config()))
            else:
                model = model_class.from_config(self.config())
        weights, stored, moved = {}, None, torch.empty(0)
        for name, tensor in self.weights():
            if tensor is not stored:  # a tied weight comes twice in a row, and is held once
                stored, moved = tensor, tensor.to(device, dtype)
            weights[name] = moved
        missing, _ = model.load_state_dict(weights, strict=False, assign=True)
        return self._frozen(model, missing).to(device)  # for buffers that no file holds

    def load_for(self, model_class: Any, compute: Compute) -> Any:
        """Load it to run on the device, where it also stays unless `compute` streams it."""
        if not compute.streams or compute.device == _CPU:
            return self.load(model_class, compute.dtype, compute.device)
        from accelerate import cpu_offload

        return cpu_offload(self.load(model_class, compute.dtype), compute.device)

    def save(self, folder: Path, model_class: Any) -> None:
        """Write it to a folder in the layout of `save_pretrained`."""
        with _quietly():
            self.load(model_class, None).save_pretrained(folder)

    def _digest_of(self, file: Path) -> str:
        return digest_once(file)

    def _frozen(self, model: Any, missing: list[str]) -> Any:
        if missing:
            place = f" in {self.folder}/" if self.folder else ""
            raise self.repository.error(f"lacks the tensor {missing[0]}{place}: download it again")
        return model.eval().requires_grad_(False)


class SavedPart(Part):
    """A folder that `save_pretrained` wrote. Only its JSON and safetensors are read."""

    def __init__(
        self, repository: Repository, folder: str, defaults: dict[str, Any] | None = None
    ) -> None:
        """Open the folder. `defaults` replace the class's own for keys that the config lacks."""
        super().__init__(repository, folder)
        self._defaults = defaults or {}

    def config(self) -> dict[str, Any]:
        config = self._defaults | self.repository.json(self.folder, "config.json")
        for key, value in flatten(config).items():
            if "_implementation" in key and "/" in str(value):  # transformers would run it
                raise self.repository.error(
                    f"names code on the Hub, as {key} in {self.folder}/config.json: remove that key"
                )
        return config

    def files(self) -> list[Path]:
        self.repository.files(self.folder, "*.json")
        stem = "model" if "model_type" in self.config() else "diffusion_pytorch_model"
        return self.repository.shards(self.folder, stem)

    def save(self, folder: Path, model_class: Any) -> None:
        weights = self.files()
        indexes = self.repository.files(self.folder, "*.index.json")
        own = [i for i in indexes if weights[0].name.startswith(i.name.partition(".")[0])]
        _copy([*weights, *own], folder)
        config = json.dumps(without_origin(self.config()), indent=2)
        (folder / "config.json").write_text(config, encoding="utf-8")

    def load(self, model_class: Any, dtype: torch.dtype | None, device: torch.device = _CPU) -> Any:
        options: dict[str, Any] = {"torch_dtype": dtype}
        if hasattr(model_class, "config_class"):  # transformers would fetch kernels from the Hub
            options = {"dtype": dtype, "use_kernels": False, "trust_remote_code": False}
        for file in self.files():
            check_contents(file)
        with _quietly():
            model, report = model_class.from_pretrained(
                self.files()[0].parent,
                use_safetensors=True,
                output_loading_info=True,
                device_map=None if device == _CPU else {"": device},
                **options | {name: self.config()[name] for name in self._defaults},
            )
        if dropped := sorted(filter(is_scale, report["unexpected_keys"])):
            raise self.repository.error(
                f"has scales such as {dropped[0]}, which its library would leave out: use an "
                "encoder in bf16, fp16 or fp32, or give it as a single file"
            )
        return self._frozen(model, sorted(report["missing_keys"]))


class RenamedPart(Part):
    """A part under its makers' tensor names, whose config is worked out from the shapes."""

    label: ClassVar[str]
    """Its name in messages."""
    rules: ClassVar[Rules]
    """From the makers' names to those of diffusers or transformers."""
    tied: ClassVar[dict[str, str]] = {}
    """The second name of each weight that is stored once and used twice."""

    @abstractmethod
    def _config(self, shapes: Shapes) -> dict[str, Any]:
        """Return the config that these shapes, under diffusers' names, imply."""

    def config(self) -> dict[str, Any]:
        stored = read_shapes(self.files(), self.owns)
        try:
            return self._config({renamed(name, self.rules): size for name, size in stored.items()})
        except KeyError as error:
            raise self.repository.error(f"holds no {self.label}: it lacks {error}") from None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for stored, tensor in read_weights(self.files(), self.owns):
            yield (name := renamed(stored, self.rules)), tensor
            if name in self.tied:
                yield self.tied[name], tensor


def renamed(name: str, rules: Rules) -> str:
    """Return a tensor's name after each rule has been applied to it."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def count_of(shapes: Shapes, prefix: str) -> int:
    """Return the length of the list of modules that has this name."""
    return len({found[1] for name in shapes if (found := re.match(rf"{prefix}\.(\d+)\.", name))})


@contextmanager
def tiling(vae: Any, enabled: bool) -> Iterator[None]:
    """Turn a VAE's tiling on only inside the context, since it also changes encoded latents."""
    vae.use_tiling = enabled
    try:
        yield
    finally:
        vae.use_tiling = False


def load_tokenizer(vocabulary: Path, **options: Any) -> Any:
    """Load the tokenizer beside a vocabulary. One that brings its own code is refused."""
    with quiet_import():
        from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(vocabulary.parent, trust_remote_code=False, **options)
    except ValueError as error:
        raise UserError(
            f"the tokenizer in {vocabulary.parent} cannot be loaded, and no code of its own is "
            f"ever run: use the base model's ({first_line(error)})"
        ) from None


def copy_tokenizer(vocabulary: Path, folder: Path) -> None:
    """Copy the tokenizer's files, which may lie among the text encoder's, to a folder."""
    patterns = ("token*", "*_tokens*.json", "*.model", "*.jinja")
    _copy({file for p in patterns for file in vocabulary.parent.glob(p) if file.is_file()}, folder)
    if (file := folder / "tokenizer_config.json").exists():
        config = without_origin(json.loads(file.read_bytes()))
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")


def without_origin(config: dict[str, Any]) -> dict[str, Any]:
    """Return a library's config without the paths that it was once loaded from."""
    return {
        key: without_origin(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.endswith("name_or_path")
        and not (key.endswith("_file") and re.search(r"[/\\]", str(value)))
    }


def digest_once(path: Path, part: str = "", compute: Callable[[], str] | None = None) -> str:
    """Digest a file, or one `part` of it, and cache that: a text encoder is many gigabytes."""

    def of_file() -> str:
        check_contents(path)
        with path.open("rb") as file:
            return digest_of_file(file)

    status = path.stat()
    key = digest_of(str(path.resolve()), status.st_size, status.st_mtime_ns)
    return cached_json(cache_dir("digests") / f"{key}{part}.json", compute or of_file)


def _copy(files: Iterable[Path], folder: Path) -> None:
    """Copy files. Weights are linked where the disk allows, but not configs, which get edited."""
    folder.mkdir()
    for file in files:
        check_contents(file)
        if file.suffix == ".safetensors":
            with suppress(OSError):
                (folder / file.name).hardlink_to(file.resolve())
                continue
        shutil.copyfile(file, folder / file.name)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide progress bars, and the table about the projection that CLIP's files have and we skip."""
    from diffusers.utils import logging as diffusers_logging
    from transformers.utils import logging

    with ExitStack() as restoring:
        for library in (logging, diffusers_logging):
            if library.is_progress_bar_enabled():
                restoring.callback(library.enable_progress_bar)
            library.disable_progress_bar()
        restoring.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        yield
