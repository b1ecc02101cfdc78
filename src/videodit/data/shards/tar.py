"""Writing a WebDataset tar, and indexing ours or another tool's.

It uses tarfile, since webdataset's writer needs each video whole in memory.
"""

import io
import json
import os
import posixpath
import tarfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from videodit.core.errors import Unusable, UserError
from videodit.core.limits import MAX_MEDIA_BYTES, MAX_TEXT_BYTES, in_mib
from videodit.core.version import check_format
from videodit.data.captions import PLACEHOLDER, check_caption_size, decode_caption
from videodit.data.shards.index import (
    EXTRA_KINDS,
    LATENT_KINDS,
    SHARD_FORMAT,
    TENSOR_PARTS,
    WITH_CHECKSUMS,
    Entry,
    Kind,
    Member,
    ShardIndex,
    Skip,
)
from videodit.data.shards.tensors import load_pickled_tensor, read_tensors
from videodit.files.checksums import digest_of, digest_of_file, seal, unseal
from videodit.files.read import File, window
from videodit.files.text import printable
from videodit.media.frames import MediaInfo
from videodit.media.read import FRAME_FOLDER_EXTENSION, MEDIA_EXTENSIONS, probe

OWN_SHARD = r"shard-(\d{6,})\.tar"
"""Matches what `shard_name` returns."""
_TARGETS = (*MEDIA_EXTENSIONS, FRAME_FOLDER_EXTENSION)
_MOST_LINKS = 16


class ShardWriter:
    """A tar that is being written, one member at a time."""

    def __init__(self, path: Path) -> None:
        self._archive = tarfile.open(path, "w", copybufsize=2**20)  # type: ignore[call-overload] # noqa: SIM115

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *details: object) -> None:
        self._archive.close()

    @property
    def size(self) -> int:
        return self._archive.offset

    def add(self, key: str, extension: str, content: bytes | BinaryIO) -> None:
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        info = tarfile.TarInfo(f"{key}.{extension}")
        info.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._archive.addfile(info, file)

    def describe(self, key: str, name: str, caption: str, record: Mapping[str, Any]) -> None:
        """Add the caption and the JSON record, which every sample of ours has."""
        self.add(key, "txt", caption.encode())
        described = {"videodit_format": SHARD_FORMAT, "name": name, **record}
        self.add(key, "json", seal(described))


def sample_key(number: int) -> str:
    """Return a sample's key. It is a number, since WebDataset would cut a name at its first dot."""
    return f"{number:09d}"


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def index_tar(shard: File, probed: Mapping[str, MediaInfo] | None = None) -> ShardIndex:
    """Scan a tar into its index. `probed` has the targets that the caller has probed, by key."""
    entries, layouts = [], Counter[str]()
    with shard.open() as file:
        samples, skipped, unused = _group_members(shard, file)
        for key, members in samples.items():
            try:
                layout, entry = _Sample(shard, file, key, members).entry((probed or {}).get(key))
            except Unusable as reason:
                skipped.append(Skip(f"{shard.name}/{key}", str(reason)))
            else:
                entries.append(entry)
                read = entry.members.values()
                others = (
                    n for n, m in members.items() if m.extension in _TARGETS and m not in read
                )
                why = "its sample has another video or picture"
                unused += [Skip(f"{shard.name}/{key}.{name}", why) for name in others]
                layouts[layout] += 1
    layout = layouts.most_common(1)[0][0] if layouts else "WebDataset tars"
    return ShardIndex(shard.size, layout, entries, skipped, unused=unused)


def read_caption(file: BinaryIO, members: Mapping[str, Member]) -> str:
    """Return a sample's caption, or an empty string if it has none."""
    if "caption" not in members:
        return ""
    raw = members["caption"].read(file)
    if members["caption"].extension == "json":  # video2dataset's, where it kept no .txt
        return printable(_caption_in(_json_object(raw)) or "").strip()
    return decode_caption(raw)


def _group_members(
    shard: File, file: BinaryIO
) -> tuple[dict[str, dict[str, Member]], list[Skip], list[Skip]]:
    """Group a tar's members into samples, wherever they lie, by their name up to its first dot.

    It also returns the members that cannot be read, and those that belong to no sample.
    """
    from webdataset.tariterators import base_plus_ext

    samples: dict[str, dict[str, Member]] = defaultdict(dict)
    skipped, unused = [], []
    try:
        with tarfile.open(fileobj=file, mode="r:", tarinfo=_BoundedHeader) as archive:
            by_name = {posixpath.normpath(info.name): info for info in archive}
            for info in (each for each in archive if not each.isdir()):
                path = PurePosixPath(printable(info.name))
                key, extension = base_plus_ext(str(path))
                name, stored = f"{shard.name}/{path}", _stored(info, by_name)
                if ".." in path.parts or path.is_absolute():
                    skipped.append(Skip(name, "its name leads out of the tar"))
                elif not key or path.name.startswith("."):
                    unused.append(Skip(name, "it is hidden, or its name has no extension"))
                elif stored is None:
                    skipped.append(Skip(name, "it is no plain file, or links to none in the tar"))
                elif extension.lower() in samples[key]:
                    raise UserError(
                        f"{shard.location} has two members named {path}, so its samples "
                        "cannot be told apart: extract them, and run `videodit pack` on them"
                    )
                else:
                    place = (stored.offset_data, stored.size, path.suffix[1:].lower())
                    samples[key][extension.lower()] = Member.at(file, *place)
            # tarfile takes a file that stops, or is damaged, between two members for a whole one.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end marker")
    except tarfile.TarError as error:
        raise UserError(
            f"{shard.location} is not a whole, uncompressed tar ({error}): copy it again, or "
            "decompress it"
        ) from None
    return dict(pair for item in samples.items() for pair in _split_dotted(*item)), skipped, unused


def _stored(
    info: tarfile.TarInfo, by_name: Mapping[str, tarfile.TarInfo]
) -> tarfile.TarInfo | None:
    """Return the member that holds this one's bytes in one piece, after any links in the tar."""
    for _ in range(_MOST_LINKS):
        if not (info.islnk() or info.issym()):
            return info if info.isreg() and not info.issparse() else None
        start = posixpath.dirname(info.name) if info.issym() else ""
        if (name := posixpath.normpath(posixpath.join(start, info.linkname))) not in by_name:
            break
        info = by_name[name]
    return None


def _split_dotted(key: str, members: dict[str, Member]) -> list[tuple[str, dict[str, Member]]]:
    """Split off samples such as `a.1.mp4` with `a.1.txt`, which WebDataset files under `a`."""
    own: dict[str, dict[str, Member]] = defaultdict(dict)
    for name, member in members.items():
        stem, _, extension = name.rpartition(".")
        has_target = any(f"{stem}.{target}" in members for target in _TARGETS) if stem else False
        if has_target and (f"{stem}.txt" in members or f"{stem}.json" in members):
            own[f"{key}.{stem}"][extension] = member
        else:
            own[key][name] = member
    return list(own.items())


class _BoundedHeader(tarfile.TarInfo):
    """A tar header with size limits. tarfile would read an extended one of any size into memory."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Any:
        info = super().frombuf(buf, encoding, errors)
        extended = (
            tarfile.XHDTYPE,
            tarfile.XGLTYPE,
            tarfile.GNUTYPE_LONGNAME,
            tarfile.GNUTYPE_LONGLINK,
        )
        if info.size < 0 or info.size > (
            MAX_TEXT_BYTES if info.type in extended else MAX_MEDIA_BYTES
        ):
            raise tarfile.ReadError(f"{info.name} claims {in_mib(info.size)}, over the limit")
        return info


class _Sample:
    """The members that share a key, on their way to an index entry."""

    def __init__(self, shard: File, file: BinaryIO, key: str, found: dict[str, Member]) -> None:
        self._file, self._key, self._found = file, key, found
        for member in found.values():
            if member.extension in ("txt", "caption", "json"):
                check_caption_size(member.size)
        self._record = _json_object(found["json"].read(file)) if "json" in found else {}
        self._ours = "videodit_format" in self._record
        check_format(
            version := self._record.get("videodit_format", 1), SHARD_FORMAT, shard.location
        )
        if version in WITH_CHECKSUMS:
            unseal(found["json"].read(file), shard.location)

    def entry(self, info: MediaInfo | None) -> tuple[str, Entry]:
        """Return the name of the sample's layout and its index entry, or raise `Unusable`."""
        found, record = self._found, self._record
        if "latents.safetensors" in found and self._ours:
            tensors = {part: self._need(f"{part}.safetensors") for part in TENSOR_PARTS}
            for part, member in tensors.items():
                read_tensors(self._file, member, record["encoded"].get("checksums", {}).get(part))
            return "videodit's encoded tars", self._entry(
                "encoded", tensors, None, record["encoded"]
            )
        if "latents.pth" in found:
            tensors = {
                "latents": found["latents.pth"],
                "text": self._need("encoder_hidden_states.pth"),
            }
            shapes = {
                part: list(load_pickled_tensor(self._file, m).shape) for part, m in tensors.items()
            }
            return "Primus pre-encoded shards", self._entry(
                "primus_latents", tensors, None, {"shapes": shapes}
            )
        if "frames" in found:
            video = load_pickled_tensor(self._file, found["frames"])
            if video.ndim != 4 or len(video) != 3 or not video.numel():
                raise Unusable(f"its frames have shape {tuple(video.shape)}, not [3, F, H, W]")
            info = MediaInfo(video.shape[3], video.shape[2], video.shape[1], None)
            return "Primus raw shards", self._entry(
                "primus_frames", {"target": found["frames"]}, info, {}
            )
        if self._ours and record.get("prompt_only"):
            extras, facts = self._extras(), {}
            with suppress(KeyError, Unusable):  # an unreadable picture is named when it is read
                picture = probe(window(self._file, *extras["source.0"][:2]))
                facts["picture"] = [picture.height, picture.width]
            return "videodit's tars", self._entry("prompt", extras, None, facts)
        if record.get("status", "success") != "success":
            raise Unusable(
                f"its download failed ({record.get('error_message') or record['status']})"
            )

        source = self._first("in.")
        target = self._first("out.") if source else self._first("") or self._first("out.")
        if target is None:
            raise Unusable(
                f"it has no video or image: after the first dot its members are named "
                f"{', '.join(found)}"
            )
        members = {"target": target, **self._extras(), **({"source.0": source} if source else {})}
        info = info or probe(window(self._file, target.offset, target.size))
        optional = source is not None or (self._ours and record.get("caption_optional"))
        layout = "video2dataset tars" if "status" in record else "WebDataset tars"
        layout = "FlowInOne pair tars" if source else "videodit's tars" if self._ours else layout
        details = {"caption_optional": True} if optional else {}
        return layout, self._entry("media", members, info, details)

    def _entry(
        self,
        kind: Kind,
        members: dict[str, Member],
        info: MediaInfo | None,
        details: dict[str, Any],
    ) -> Entry:
        content = [members[part] for part in ("target", *TENSOR_PARTS) if part in members]
        digests = [digest_of_file(window(self._file, m.offset, m.size)) for m in content]
        texts = (self._found.get(name) for name in ("txt", "caption.txt", "caption"))
        if text := next((text for text in texts if text and text.size), None):
            members["caption"] = text
        elif _caption_in(self._record) is not None:
            members["caption"] = self._found["json"]
        caption = read_caption(self._file, members)
        if kind not in LATENT_KINDS and (found := PLACEHOLDER.search(caption)):
            details = details | {"placeholder": found[0]}
        name = self._record.get("name", self._key) if self._ours else self._key
        if self._ours and "own" in self._record:
            details = details | {"own": self._record["own"]}
        return Entry(
            name, kind, members, digest_of(digests), caption and digest_of(caption), info, details
        )

    def _extras(self) -> dict[str, Member]:
        """Return the extra files by KIND.NUMBER. `pack` names them KIND.NUMBER.EXTENSION."""
        names = [name for name in self._found if self._ours and name.split(".")[0] in EXTRA_KINDS]
        return {name.rpartition(".")[0]: self._found[name] for name in names}

    def _first(self, prefix: str) -> Member | None:
        return next((self._found[prefix + e] for e in _TARGETS if prefix + e in self._found), None)

    def _need(self, name: str) -> Member:
        if name not in self._found:
            raise Unusable(f"it has no {name}")
        return self._found[name]


def _caption_in(record: Mapping[str, Any]) -> str | None:
    values = map(record.get, ("caption", "prompt", "text"))
    return next((value for value in values if isinstance(value, str)), None)


def _json_object(raw: bytes) -> dict[str, Any]:
    """Parse a sample's JSON, or return {} for anything else that other tools put there."""
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
