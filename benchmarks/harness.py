"""Time contenders in turn, each in a process of its own so that its peak memory is its own."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Work = Callable[[], object]
MOOD = Path(sysconfig.get_path("scripts"), "mood")


def command(*words: object, **settings: str) -> bytes:
    return subprocess.run(
        list(map(str, words)), env=os.environ | settings, check=True, capture_output=True
    ).stdout


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_bytes: int
    result: Any  # the last round's

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(contenders: Mapping[str, Work], rounds: int) -> dict[str, Timing]:
    """Alternating the contenders spreads a drifting machine's noise over all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    last = {}
    fresh = multiprocessing.get_context("forkserver")
    with ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, fresh)) for name in contenders}
        for _ in range(rounds):
            for name, work in contenders.items():
                taken, *last[name] = pools[name].submit(_timed, work).result()
                seconds[name].append(taken)
    return {name: Timing(seconds[name], *last[name]) for name in contenders}


def _timed(work: Work) -> tuple[float, int, Any]:
    started = time.perf_counter()
    result = work()
    taken = time.perf_counter() - started
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return taken, peak * (1 if sys.platform == "darwin" else 1024), result


def show(title: str, timings: Mapping[str, Timing], images: int | None = None) -> None:
    """A Markdown table. The first contender is ours."""
    ours = next(iter(timings.values())).median
    print(f"\n### {title}\n")
    print("| | Median s | Range s | Images/s | Peak GB | Ours is |\n|---|---|---|---|---|---|")
    for name, timing in timings.items():
        cells = [
            name,
            f"{timing.median:.2f}",
            f"{min(timing.seconds):.2f}–{max(timing.seconds):.2f}",
            f"{images / timing.median:,.1f}" if images else "",
            f"{timing.peak_bytes / 1e9:.2f}",
            f"{timing.median / ours:.2f}×",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
