"""The Prefect options that every task has."""

import errno
from typing import Any

from prefect.cache_policies import NO_CACHE

LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


def _passing(task: Any, run: Any, state: Any) -> bool:
    """Storage and network errors, a damaged artifact among them. Never a user's mistake."""
    return isinstance(state.data, OSError) and state.data.errno not in LASTING


# The artifact store is the cache, so Prefect need not hash any inputs.
ONCE: dict[str, Any] = {"cache_policy": NO_CACHE}
RETRIED: dict[str, Any] = ONCE | {
    "retries": 3,
    "retry_delay_seconds": [1, 5, 20],
    "retry_condition_fn": _passing,
}
