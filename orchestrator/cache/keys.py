"""Content hashes."""

import hashlib
import json
from typing import Any


def digest_bytes(content: bytes) -> str:
    """The SHA-256 of `content`, in hex."""
    return hashlib.sha256(content).hexdigest()


def digest_of(value: Any) -> str:
    """The hash of JSON values, whatever the order of their keys."""
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
