"""Keeps the work going when the reader of standard output or error goes away, as `head` or a closed terminal does."""

import errno
import io
import os
import signal
import sys
from typing import Any


class _DiscardingOutput(io.FileIO):
    """An output file that silently discards writes once its pipe or terminal has been closed."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.was_terminal = self.isatty()

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno == errno.EPIPE or (error.errno == errno.EIO and self.was_terminal):
                return len(content)
            raise


def outlive_readers() -> None:
    """Keep this process, and the Ray that it starts, going when its output or its terminal is closed."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # it was closed before the start
            setattr(sys, name, open(os.devnull, "w", errors="backslashreplace"))  # noqa: PTH123, SIM115
        elif stream is getattr(sys, f"__{name}__"):
            buffer = io.BufferedWriter(_DiscardingOutput(stream.fileno()))
            by_line = stream.line_buffering or stream.write_through
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=by_line))


def has_lost_terminal() -> bool:
    """Return whether standard output went to a terminal that has since been closed."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(raw, _DiscardingOutput) and raw.was_terminal and not raw.isatty()
