"""Calls everything in the public interface wrongly, and prints a line for each problem. It needs the fake driver.

`sweep.py FOLDER START [REGEX]` begins with the member of index START. With REGEX it visits only the members that match,
and prints every outcome. FOLDER/progress always holds the index and the call under way, for after a crash.
"""

import gc
import mmap
import os
import re
import resource
import signal
import sys
import warnings
from pathlib import Path

from cuda import core
from misuse import surface
from misuse.calls import Call, spoilt_arguments, spoilt_states
from support import FakeDriver
from system import nvml_stand_in

SECONDS_FOR_A_CALL = 30
MEMORY_CAP = 3 << 29
# A number here is a raw handle or address, for which the caller vouches: the driver gets it unchecked.
UNCHECKED = r"((handle|ptr|dptr|dst|src|stream_ptr|stream)|deallocate of \w+ size)=(-?\d+|True)$"
# What raises whatever it is given, as it should.
REFUSALS = "not constructed directly|comes from|does not implement|abstract|immutable|NumPy cannot read"
# Where a fraction does no harm. Elsewhere Cython's conversion to a C integer would drop it without a word.
FRACTIONS = (
    r"\b(timeout_ms|search|max_size_bytes|backfill|others|array|mipmap_level_bias|m.._mipmap_level_clamp"
    r"|DeviceArray\.fill value)="
)
TYPES_FOR_A_MEMBER = 3  # Of those that inherit it. The others get only the right arguments, in every state.


def is_error(outcome):
    return isinstance(outcome, Exception)


class Sweep:
    def __init__(self, folder, is_verbose):
        with open(folder / "progress", "w+b") as file:
            file.truncate(1024)
            self.progress = mmap.mmap(file.fileno(), 0)
        self.fake, self.is_verbose = FakeDriver(), is_verbose
        self.index, self.case, self.calls = 0, "", 0
        self.types = surface.sample_types()
        self.known = set(self.types.values())
        sys.unraisablehook = lambda event: self.report(f"raised {event.exc_value!r} where nothing can catch it")

    def report(self, problem):
        print(f"{self.case}: {problem}"[:400], flush=True)

    def begin(self, case):
        self.case = case
        self.progress[:] = f"{self.index} {case}".encode()[:1024].ljust(1024)
        signal.alarm(SECONDS_FOR_A_CALL)

    def attempt(self, function, *arguments):
        """The result, or the exception."""
        try:
            return function(*arguments)
        except Exception as error:
            if isinstance(error, SystemError | UnboundLocalError | RecursionError | AssertionError):
                self.report(repr(error))
            return error.with_traceback(None)

    def use(self, thing, world):
        """A bad value that was accepted must not crash what comes next."""
        for each in thing[:3] if isinstance(thing, list | tuple) else [thing]:
            if not surface.is_ours(cls := type(each)):
                continue
            if cls not in self.known:
                self.known.add(cls)
                self.report(f"gives a {cls.__name__}, of which there is no sample")
            self.attempt(repr, each)
            for name in surface.attributes_of(cls):
                self.attempt(getattr, each, name)
            if isinstance(each, core.LaunchConfig):
                self.attempt(core.launch, world.default_stream, each, world.kernel, 0, 0, 0)
            elif isinstance(each, core.graph.GraphNode):
                self.attempt(lambda node: node.graph.instantiate(), each)

    def run(self, member, sample, text, spoil=None):
        self.begin(f"{member}{f' of {sample}' if sample else ''} {text}")
        call = self.attempt(Call, member, sample)
        if is_error(call):
            return None, call
        if spoil and is_error(failure := self.attempt(spoil, call)):
            return None, failure
        outcome = self.attempt(call)
        self.calls += 1
        if self.is_verbose:
            print(f"{self.case} -> {self.attempt(ascii, outcome)}"[:250], flush=True)
        self.use(outcome, call.world)
        if (outcome is None and member.parameters) or member.name == "__init__":
            self.use(call.receiver, call.world)
        for violation in self.fake.take_violations():
            if not re.search(UNCHECKED, self.case):
                self.report(f"the driver was misused: {violation}")
        return call, outcome

    def visit(self, member):
        reached, failure = set(), "there is no sample of its class"
        for sample in [None] if member.receivers is None else member.receivers:
            right, outcome = self.run(member, sample, "rightly")
            failure = repr(outcome)
            if member.is_assignment and isinstance(outcome, AttributeError | NotImplementedError):
                return  # It is read-only.
            if right is None:
                continue
            cases, kind = list(spoilt_states(right)), type(right.receiver)
            if not is_error(outcome) or not member.parameters:
                if kind not in reached and len(reached) < TYPES_FOR_A_MEMBER and member.name != "__init__":
                    cases += spoilt_arguments(right, self.types)
                reached.add(kind)
            elif type(outcome) is NotImplementedError or re.search(REFUSALS, failure):
                reached.add(kind)
            del right, outcome
            accepted = [text for text, spoil in cases if not is_error(self.run(member, sample, text, spoil)[1])]
            for text in accepted:
                if (
                    "1.5" in text
                    and text.replace("1.5", "'nonsense'") not in accepted
                    and not re.search(FRACTIONS, f"{member} {text}")
                ):
                    self.case = f"{member} {text}"
                    self.report("is taken for an integer")
        if not reached and str(member) != "Operator.torch_op":  # ops/test_torch.py has the tensors that it needs.
            self.case = str(member)
            self.report(f"is not reached: {failure}")


def confine(folder):
    """Keep the sweep away from real devices, from other folders and from the host's memory."""
    if not FakeDriver.is_loaded():
        sys.exit("The sweep runs only on the fake driver.")
    nvml_stand_in.require_only(nvml_stand_in.load(folder))
    os.chdir(folder)
    os.environ.update(dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR", "CUDA_CORE_CACHE_DIR"], str(folder)))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")


def main(folder, start, pattern="", is_verbose=False):
    confine(folder)
    sweep = Sweep(folder, is_verbose)
    members = list(surface.members(sweep.types))
    gc.freeze()  # Running out of memory starts a full collection.
    for sweep.index in range(int(start), len(members)):
        if re.search(pattern, str(members[sweep.index])):
            sweep.visit(members[sweep.index])
    sweep.begin("the end of the process")
    print(f"{len(members)} members, {sweep.calls} calls", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:], is_verbose=len(sys.argv) > 3)
