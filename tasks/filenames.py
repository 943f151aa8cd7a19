"""Users' names as the names of files."""

import hashlib
import re


def file_name(name: str) -> str:
    """`name` if it is safe as a file's name; otherwise something like it that no other name gives."""
    safe, spelled = re.sub(r"[^\w.+=,@() -]", "_", name).strip(" .").lstrip("-"), name.encode(errors="backslashreplace")
    if safe == name and len(spelled) <= 200:
        return name
    return f"{safe[:40]}-{hashlib.sha256(spelled).hexdigest()[:8]}".lstrip("-")
