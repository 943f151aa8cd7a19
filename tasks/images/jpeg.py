"""Reading a JPEG's header directly, which is many times quicker than opening the file with an image library."""

from typing import NamedTuple

_START, _END = b"\xff\xd8", b"\xff\xd9"
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_SCAN, _EXIF, _ADOBE = 0xDA, 0xE1, 0xEE


class Size(NamedTuple):
    """An image's size in pixels."""

    width: int
    height: int


def ordinary_jpeg(file: bytes) -> Size | None:
    """Return the size of an ordinary JPEG, or None for any other file.

    An ordinary JPEG is a complete file in 8-bit grey or YCbCr, which every decoder reads in the same way.
    """
    if not (file.startswith(_START) and file.endswith(_END)):
        return None
    place, size = len(_START), None
    while place + 4 <= len(file) and file[place] == 0xFF:
        marker, length = file[place + 1], int.from_bytes(file[place + 2 : place + 4])
        if marker == _SCAN:
            return size
        body = file[place + 4 : place + 2 + min(length, 20)]
        if marker == _ADOBE and body.startswith(b"Adobe") and body[11:12] != b"\x01":
            return None  # its channels are not YCbCr
        if marker in _HUFFMAN_FRAMES:
            if len(body) < 9 or body[0] != 8 or body[5] not in (1, 3) or body[6::3] == b"RGB":
                return None
            size = Size(int.from_bytes(body[3:5]), int.from_bytes(body[1:3]))
            if not min(size):
                return None
        place += 2 + length
    return None


def exif_of(file: bytes) -> bytes | None:
    """Return the EXIF block of an ordinary JPEG, if it has one."""
    place = len(_START)
    while file[place + 1] != _SCAN:
        end = place + 2 + int.from_bytes(file[place + 2 : place + 4])
        if file[place + 1] == _EXIF and file.startswith(b"Exif\0\0", place + 4):
            return file[place + 4 : end]
        place = end
    return None
