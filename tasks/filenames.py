"""Turning names that users chose into safe file names."""

import hashlib
import re


def file_name(name: str) -> str:
    """Return `name` if it is a safe file name. Otherwise return a cleaned version, made unique by a hash of `name`."""
    safe = re.sub(r"[^\w.+=,@() -]", "_", name).strip(" .").lstrip("-")
    encoded = name.encode(errors="backslashreplace")
    if safe == name and len(encoded) <= 200:
        return name
    return f"{safe[:40]}-{hashlib.sha256(encoded).hexdigest()[:8]}".lstrip("-")
