"""Times rivals in turns, so that a change in the machine's speed falls on all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

# Does the work once and gives the seconds that count.
Probe = Callable[[], float]

TURN_SECONDS = 0.05
NAP_SECONDS = 0.01
MOST_NAPS = 100


def timed(call: Callable[[], object]) -> Probe:
    def probe() -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    return probe


def wait_until_idle() -> None:
    """A runtime's threads spin for a while after its call, on cores that the next one needs."""
    for _ in range(MOST_NAPS):
        before = time.process_time()
        time.sleep(NAP_SECONDS)
        if time.process_time() - before < NAP_SECONDS / 10:
            return


def turn(probe: Probe) -> float:
    wait_until_idle()
    deadline = time.perf_counter() + TURN_SECONDS
    times = [probe()]
    while time.perf_counter() < deadline:
        times.append(probe())
    return statistics.median(times[1:] or times)  # The first call wakes the threads.


def interleave(probes: Mapping[str, Probe], seconds: float) -> tuple[dict[str, float], int]:
    """The median time of each warmed-up probe, and how many rounds there were. There is at least one."""
    turns: dict[str, list[float]] = {name: [] for name in probes}
    deadline, rounds, rng = time.perf_counter() + seconds, 0, random.Random(0)
    while not rounds or time.perf_counter() < deadline:
        for name in rng.sample(list(probes), len(probes)):
            turns[name].append(turn(probes[name]))
        rounds += 1
    return {name: statistics.median(times) for name, times in turns.items()}, rounds
