"""Checksums that reveal damage, and short digests for cache keys and fingerprints.

Checksums are XXH3, which keeps pace with memory. Digests are SHA-256, which is far slower.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from videodit.core.errors import Damaged
from videodit.core.version import check_format

_KEY = "checksum"
_DIGEST_LENGTH = 24


def checksum_of(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def checksum_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def seal(contents: Mapping[str, Any], indent: int | None = None) -> bytes:
    """Return a mapping as JSON, with a checksum that does not depend on white space."""
    plain = json.loads(json.dumps(contents, default=str))
    plain.pop(_KEY, None)
    checksum = checksum_of(json.dumps(plain).encode())
    return json.dumps(plain | {_KEY: checksum}, indent=indent).encode()


def unseal(raw: bytes | str, location: object, versions: range | None = None) -> dict[str, Any]:
    """Return what `seal` was given, or raise `Damaged`.

    `versions` are the values of `format_version` that have a checksum. An earlier one is taken
    without, and a later one is refused.
    """
    try:
        stored = json.loads(raw)
        checksum = stored.pop(_KEY, "")
        version = int(stored["format_version"]) if versions else 0
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        raise Damaged.file(location) from None
    if versions:
        check_format(version, versions[-1], str(location))
    is_earlier = versions is not None and version < versions.start
    if not is_earlier and checksum not in (None, checksum_of(json.dumps(stored).encode())):
        raise Damaged.file(location, f"restore it. If you edited it, set its {_KEY} to null")
    return stored


def digest_of(*parts: object) -> str:
    """Hash values whose `repr` is stable: numbers, strings, bytes, and lists or tuples of them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGEST_LENGTH]


def digest_of_file(file: BinaryIO) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]  # type: ignore[call-overload]
