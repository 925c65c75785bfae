"""Run a command for as long as its own parent lives: `python -m …guard GRACE COMMAND…`.

The parent holds the other end of standard input. However it ends, even by SIGKILL, the pipe
closes, and the command is stopped with everything that it started, after GRACE seconds
in which it may end by itself.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil


def main(grace: float, command: list[str]) -> int:
    """Run `command` until it ends, the parent dies or SIGTERM comes, and return its exit code."""
    finished = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: finished.set())
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, close_fds=False, start_new_session=True
    )

    def watch_parent() -> None:
        os.read(0, 1)
        finished.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    while child.poll() is None and not finished.wait(0.2):
        pass

    descendants = psutil.Process().children(recursive=True)
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(grace)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    for process in descendants:  # Some will have left the group.
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return child.wait()


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
