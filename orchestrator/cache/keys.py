"""The hash functions from which cache keys are made."""

import hashlib
import json
from typing import Any


def digest_bytes(content: bytes) -> str:
    """Return the SHA-256 of `content`, in hex."""
    return hashlib.sha256(content).hexdigest()


def digest_of(value: Any) -> str:
    """Return the SHA-256 of a JSON value, in hex. The order of dictionary keys does not affect it."""
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
