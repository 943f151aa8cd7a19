"""JSON files that carry their own checksum, so that a damaged file is treated as missing."""

import json
from pathlib import Path
from typing import Any

from orchestrator.cache.keys import digest_bytes
from tasks.atomic import write_file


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
