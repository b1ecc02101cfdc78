"""A pretrained pipeline in diffusers' layout, on disk or on the Hugging Face Hub."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from videodit.core.digest import digest_of, digest_of_file
from videodit.core.errors import UserError
from videodit.core.storage import cache_dir, write_text
from videodit.core.tensor_files import is_whole, load_tensors

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class PipelineFolder:
    """Only JSON and safetensors are read, so nothing downloaded is unpickled."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._is_local = Path(location).exists()
        if not self._is_local and not _HUB_ID.fullmatch(location):
            raise self.error("does not exist: give a diffusers folder, or a Hub id like owner/name")

    def error(self, problem: str) -> UserError:
        return UserError(f"model.pretrained={self.location} {problem}")

    def config(self, name: str) -> dict[str, Any]:
        """One of the JSON files, such as `vae/config.json`. It downloads no weights."""
        try:
            return json.loads((self._root("*.json") / name).read_text(encoding="utf-8"))
        except (FileNotFoundError, NotADirectoryError):
            raise self.error(
                f"has no {name}: give a whole pipeline in diffusers' layout, as in the Hub "
                "repositories whose names end in -Diffusers"
            ) from None
        except ValueError as error:
            raise self.error(f"has a damaged {name} ({error}): download it again") from None

    def subfolder(self, name: str) -> Path:
        """Downloads that part if need be."""
        patterns = (f"{name}/*.{kind}" for kind in ("json", "safetensors", "model"))
        folder = self._root(*patterns) / name
        if not folder.is_dir():
            raise self.error(f"has no {name}/ folder: download the whole pipeline")
        return folder

    def weight_files(self, name: str) -> list[Path]:
        """The part's safetensors files, each checked to be whole."""
        folder = self.subfolder(name)
        stem = "model" if name == "text_encoder" else "diffusion_pytorch_model"
        files = [folder / f"{stem}.safetensors"]
        if (folder / (index := f"{stem}.safetensors.index.json")).exists():
            shards = set(self.config(f"{name}/{index}")["weight_map"].values())
            files = [folder / shard for shard in sorted(shards)]
        for file in files:
            if not is_whole(file):
                raise self.error(f"lacks {name}/{file.name}, or part of it: download it again")
        return files

    def tokenizer(self) -> Path:
        """Checked here, because without its vocabulary a tokenizer loads, and knows no words."""
        folder = self.subfolder("tokenizer")
        if not any(folder.glob("tokenizer.json")) and not any(folder.glob("*.model")):
            raise self.error("has no tokenizer/tokenizer.json: download it again")
        return folder

    def check_files(self, *models: str) -> None:
        """Find what is missing before anything loads. Hub files are checked as they arrive."""
        for name in models if self._is_local else ():
            self.weight_files(name)

    def digest(self, name: str) -> str | None:
        """Of a part's weights and config, and a text encoder's vocabulary. None if it is absent."""
        try:
            files, config = self.weight_files(name), self.config(f"{name}/config.json")
            if name == "text_encoder":
                files += sorted(
                    [*self.tokenizer().glob("tokenizer.json"), *self.tokenizer().glob("*.model")]
                )[:1]
        except UserError:
            return None
        # Keys such as _name_or_path and transformers_version say only who saved it.
        settings = {k: v for k, v in config.items() if k[0] != "_" and not k.endswith("_version")}
        return digest_of(json.dumps(settings, sort_keys=True), [_digest_once(f) for f in files])

    def weights(self, name: str) -> Iterator[tuple[str, Tensor]]:
        for file in self.weight_files(name):
            yield from load_tensors(file)

    def _root(self, *patterns: str) -> Path:
        if self._is_local:
            return Path(self.location)
        try:
            return _download(self.location, patterns)
        except Exception as error:  # the Hub's errors and its HTTP client's share no base class
            reason = str(error).strip().partition("\n")[0]
            raise self.error(
                f"is not a folder here, and the Hub did not serve it ({reason}): "
                "check the name, the network and `hf auth login`"
            ) from None


def _digest_once(path: Path) -> str:
    """Remembered in the cache, since a text encoder is many gigabytes."""
    status = path.stat()
    memo = cache_dir("digests") / digest_of(str(path.resolve()), status.st_size, status.st_mtime_ns)
    if not memo.exists():
        with path.open("rb") as file:
            write_text(memo, digest_of_file(file))
    return memo.read_text()


@functools.cache
def _download(repository: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=list(patterns)))
