"""Changes this process's environment variables temporarily."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment_with(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables within the context, or remove those whose value is None.

    The whole environment is restored afterwards, including any variables that Ray has set in the meantime.
    """
    before = dict(os.environ)
    try:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
