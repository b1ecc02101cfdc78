"""The files of a pretrained model, on disk or on the Hugging Face Hub."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import Any

from videodit.core.errors import UserError, first_line
from videodit.files.inventory import IN_EXPORT, check_contents
from videodit.files.tensor_files import is_whole

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)()")
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[^/]*/)*[^/]+)")
_MAY_DOWNLOAD = ContextVar("may_download", default=True)

INDEX = "model_index.json"


class Repository:
    """A local folder or file, or a Hub id. Only the files that are asked for are downloaded."""

    def __init__(self, key: str, location: str, revision: str | None = None) -> None:
        """Check the location's form. `key` is the setting that named it, for messages."""
        self.key, self.location, self._revision = key, location, revision
        self.is_local = Path(location).exists()
        is_file_name = location.endswith((".safetensors", ".pth", ".gguf"))
        on_the_hub = (_HUB_FILE if is_file_name else _HUB_ID).fullmatch(location)
        self._hub_id, self._hub_file = on_the_hub.groups() if on_the_hub else (location, "")
        if not self.is_local and not on_the_hub:
            raise self.error("does not exist: give a path, or a Hub id like owner/name")
        if self.is_local and revision is not None:
            raise self.error("is on disk, where there are no revisions: remove model.revision")

    @property
    def is_file(self) -> bool:
        """Whether the location is one file. On the Hub, that is named as OWNER/NAME/PATH."""
        return Path(self.location).is_file() if self.is_local else bool(self._hub_file)

    def file(self) -> Path:
        """Return the path of a location that `is_file`, downloading it if need be."""
        if self.is_local:
            return Path(self.location)
        if not (found := self.files("", self._hub_file)):
            raise self.error("is not on disk, and that repository has no such file: check the name")
        return found[0]

    def beside(self, key: str, path: str) -> "Repository":
        """Return another file of the same Hub repository and revision, for the setting `key`."""
        return Repository(key, f"{self._hub_id}/{path}", self._revision)

    def error(self, problem: str) -> UserError:
        """Return an error whose message begins with the setting and the location."""
        return UserError(f"{self.key}={self.location} {problem}")

    def files(self, folder: str, pattern: str) -> list[Path]:
        """Return the files in a subfolder that match a glob pattern, in sorted order."""
        path = str(PurePosixPath(folder, pattern))
        # A config is small, and one request for all of them is quicker than one for each.
        wanted = "*.json" if pattern.endswith(".json") else path
        try:
            if self.is_local:
                root = Path(self.location)
            elif _MAY_DOWNLOAD.get():
                root = _download(self._hub_id, self._revision, wanted)
            else:
                root = _snapshot(self._hub_id, self._revision, wanted, local_files_only=True)
        except Exception as error:  # the Hub's errors and its HTTP client's share no base class
            reason = first_line(error)
            revision = "model.revision, " if self._revision else ""
            raise self.error(
                f"is not on disk, and the Hub did not serve it ({reason}): "
                f"check the name, {revision}the network and `hf auth login`"
            ) from None
        if folder and (root / IN_EXPORT).is_file():  # libraries read the small files unchecked
            for file in (root / folder).glob("*.*"):
                if file.suffix in (".json", ".model", ".jinja"):
                    check_contents(file)
        return sorted(root.glob(path))

    def json(self, folder: str, name: str) -> dict[str, Any]:
        """Read a JSON file. Raise UserError if it is missing or damaged."""
        path = PurePosixPath(folder, name)
        if not (found := self.files(folder, name)):
            raise self.error(f"has no {path}: download the whole model")
        check_contents(found[0])
        try:
            return json.loads(found[0].read_text(encoding="utf-8"))
        except ValueError as error:
            raise self.error(f"has a damaged {path} ({error}): download it again") from None

    def shards(self, folder: str, stem: str) -> list[Path]:
        """Return `STEM.safetensors` or the files of its index, each checked to be whole."""
        names = [f"{stem}.safetensors"]
        if self.files(folder, index := f"{stem}.safetensors.index.json"):
            names = sorted(set(self.json(folder, index)["weight_map"].values()))
        found = {file.name: file for file in self.files(folder, f"{stem}*.safetensors")}
        for name in names:
            if name not in found or not is_whole(found[name]):
                path = PurePosixPath(folder, name)
                raise self.error(f"lacks {path}, or part of it: download it again")
        return [found[name] for name in names]


@contextmanager
def without_downloads() -> Iterator[None]:
    """Let a repository on the Hub have only the files that are in its cache, inside the context."""
    token = _MAY_DOWNLOAD.set(False)
    try:
        yield
    finally:
        _MAY_DOWNLOAD.reset(token)


def _snapshot(repository: str, revision: str | None, pattern: str, **more: Any) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, revision=revision, allow_patterns=[pattern], **more))


_download = functools.cache(_snapshot)
