"""Keeping connections to this machine away from a proxy, which downloads still use."""

import os
from urllib.request import getproxies

THIS_MACHINE = ("127.0.0.1", "localhost", "::1")


def bypass_for_loopback() -> dict[str, str]:
    """Add loopback to `no_proxy`, here and in children, and return what other shells must set."""
    found = getproxies()
    proxies = {scheme: url for scheme, url in found.items() if scheme != "no"}
    if not proxies or found.get("no") == "*":
        return {}
    hosts = [*filter(None, map(str.strip, found.get("no", "").split(","))), *THIS_MACHINE]
    settings = dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(dict.fromkeys(hosts)))
    for scheme, url in proxies.items():
        # Once no_proxy is set, Python no longer asks macOS for the system's proxies.
        os.environ[f"{scheme}_proxy"] = url
        if url.startswith("socks://"):  # As GNOME writes it. No httpx client would start.
            settings[f"{scheme}_proxy"] = url.replace("socks", "socks5", 1)
    os.environ.update(settings)
    return settings
