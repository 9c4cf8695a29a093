"""Times and peak memory of several contenders on one job, and the table that compares them."""

import ctypes
import gc
import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fixtures.device import get_device


@dataclass(frozen=True)
class Timing:
    """`growth` is the most resident memory that the job added, in bytes. Only Linux tells."""

    seconds: float
    growth: int | None = None
    result: Any = None


def read_resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak():
    """Hands freed memory back to the system, resets the process's peak and returns what is resident."""
    gc.collect()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return read_resident_bytes("VmRSS")
    return None


def time_in_turns(functions, max_rounds, max_seconds=math.inf):
    """Each function's median seconds and last result. They take turns, as a shared machine's speed drifts.

    On one CPU thread the clock is the process's own, which other processes do not advance.
    """
    is_serial = torch.get_num_threads() == 1 and get_device() == "cpu"
    clock, rounds = time.process_time if is_serial else time.perf_counter, []
    while len(rounds) < max_rounds and np.sum(rounds) < max_seconds:
        timed = [(clock(), function(), clock()) for function in functions]
        rounds.append([end - start for start, _, end in timed])
    return np.median(rounds, axis=0).tolist(), [result for _, result, _ in timed]


def find_best_peer(results):
    """Of one job's results by contender. Every contender whose name does not start with studylib is a peer."""
    peers = [name for name in results if not name.startswith("studylib")]
    return min(peers, key=lambda name: results[name].seconds, default=None)


def format_table(timings):
    yield f"{'job':<24}{'contender':<26}{'seconds':>9}{'added MB':>10}  lead over the best peer"
    for job, results in timings.items():
        best = find_best_peer(results)
        for name, timing in sorted(results.items(), key=lambda item: item[1].seconds):
            lead = (
                f"{results[best].seconds / timing.seconds:.2f}x {best}"
                if best and name.startswith("studylib")
                else ""
            )
            growth = "" if timing.growth is None else f"{timing.growth / 1e6:.0f}"
            yield f"{job:<24}{name:<26}{timing.seconds:>9.3g}{growth:>10}  {lead}".rstrip()
