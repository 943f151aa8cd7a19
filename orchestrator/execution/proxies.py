"""Keeping this machine's connections to itself from going through a web proxy."""

import os

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


def bypassing_proxies() -> dict[str, str]:
    """Return the variables that add loopback to the user's `no_proxy`. Downloads still go through the proxy."""
    given = os.getenv("no_proxy") or os.getenv("NO_PROXY") or ""
    if given.strip() == "*":
        return {}
    hosts = ",".join(dict.fromkeys(filter(None, [*given.split(","), *LOOPBACK_NAMES])))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
