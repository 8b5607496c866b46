"""Fuzz the parsers under a memory cap. A case depends only on its fuzzer and its number, which a failure shows."""

import argparse
import faulthandler
import itertools
import random
import time
import warnings

from fuzz.targets import TARGETS, compiled, shared
from support import cap_memory


def fuzz(name, numbers, seconds):
    deadline, outcomes = time.monotonic() + seconds, [0, 0]
    for number in numbers:
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            outcomes[TARGETS[name](random.Random(f"{name} {number}"))] += 1
        except BaseException as error:
            error.add_note(f"To repeat: ci/fuzz {name} --first {number} --cases 1")
            raise
        if time.monotonic() > deadline:
            break
    print(f"{name}: {outcomes[True]} accepted, {outcomes[False]} refused", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="ci/fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGETS), help=f"by default all of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=15, help="for each fuzzer")
    parser.add_argument("--cases", type=int, help="for each fuzzer, however long they take")
    parser.add_argument("--first", type=int, default=random.randrange(2**32), help="the first case's number")
    options = parser.parse_args()
    print(f"From case {options.first}", flush=True)
    faulthandler.enable()
    warnings.filterwarnings("ignore", "PTX from NVRTC")
    compiled("cubin"), shared()  # The compiler and the fake driver reserve address space.
    cap_memory(1 << 30)
    for name in options.names:
        numbers = itertools.islice(itertools.count(options.first), options.cases)
        fuzz(name, numbers, float("inf") if options.cases else options.seconds)


if __name__ == "__main__":
    main()
