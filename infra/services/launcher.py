"""`python -m …launcher MODULE…` is `python -m MODULE…`, quicker to start and to end."""

import atexit
import gc
import runpy
import sys


def reduce_garbage_collection() -> None:
    """Collect garbage less often, and skip the collection at exit.

    The libraries' imports make millions of lasting objects, which Python would otherwise scan many
    times as they load, and again at exit.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


if __name__ == "__main__":
    reduce_garbage_collection()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
