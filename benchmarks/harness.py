"""What the benchmarks of speed share: clocks, memory (on Linux), fresh processes and tables."""

import multiprocessing
import re
import timeit
from pathlib import Path

START_UP = 120  # seconds that a process always has for its first value


class Unfinished(Exception):
    """A process ran out of time, or failed."""


def seconds(work, repeat=3):
    return min(timeit.repeat(work, number=1, repeat=repeat))


def megabytes(kind="VmHWM"):
    """This process's resident memory: its peak so far, or with "VmRSS", what it holds now."""
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def each_in_own_process(stages, *arguments, limit):
    """Yield what the generator `stages(*arguments)` yields, allowing `limit` seconds for each value."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(theirs, stages, arguments))
    process.start()
    theirs.close()
    patience = max(limit, START_UP)
    try:
        while ours.poll(patience):
            if (value := ours.recv()) is StopIteration:
                return
            patience = limit
            yield value
        raise Unfinished(f"none in {patience:g} s")
    except EOFError:
        raise Unfinished("failed") from None  # the process has printed why
    finally:
        process.kill()
        process.join()


def _send(pipe, stages, arguments):
    for value in stages(*arguments):
        pipe.send(value)
    pipe.send(StopIteration)


def duration(time):
    unit, name = next(((u, name) for u, name in ((1, "s"), (1e-3, "ms")) if time >= u), (1e-6, "µs"))
    return f"{time / unit:.{0 if time >= 10 * unit else 1}f} {name}"


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
