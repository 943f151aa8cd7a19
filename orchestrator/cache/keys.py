"""The hashes of cache keys, and JSON files that carry their own, so that a damaged file counts as missing."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tasks.atomic import write_file


def digest_bytes(content: bytes) -> str:
    """Return the SHA-256 of `content`, in hex."""
    return hashlib.sha256(content).hexdigest()


def digest_of(value: Any) -> str:
    """Return the SHA-256 of a JSON value, in hex. The order of dictionary keys does not affect it."""
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def write_checked_json(path: Path, value: Any) -> None:
    """Write `value` as one line of JSON, after a line with the checksum of that JSON."""
    content = json.dumps(value, allow_nan=False).encode()
    write_file(path, digest_bytes(content).encode() + b"\n" + content)


def read_checked_json(path: Path) -> Any:
    """Return the stored value, or None if the file is missing or damaged."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(content) if checksum == digest_bytes(content).encode() else None
