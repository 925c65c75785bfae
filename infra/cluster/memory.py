"""How much more memory this process and its children may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroups v2 and v1: the limit, the usage, and the page cache in it that can be dropped.
FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available() -> int:
    """In bytes, within the limit of any container or batch job that we are in."""
    return min([psutil.virtual_memory().available, *_left_in_cgroups()])


def _left_in_cgroups() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in FILES:
            continue
        own, (limit, usage, cache) = Path(path.lstrip("/")), FILES[controller]
        for group in (CGROUPS / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # It is hidden from us, or its limit is "max".
                left = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield left + int(stat.get(cache, 0))
