"""Changing this process's environment variables temporarily, and keeping loopback from going through a web proxy."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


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


def bypassing_proxies() -> dict[str, str]:
    """Return the variables that add loopback to the user's `no_proxy`. Downloads still go through the proxy."""
    given = os.getenv("no_proxy") or os.getenv("NO_PROXY") or ""
    if given.strip() == "*":
        return {}
    hosts = ",".join(dict.fromkeys(filter(None, [*given.split(","), *LOOPBACK_NAMES])))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
