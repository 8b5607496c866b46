"""Run nvcc on a job, and keep only the device code."""

import os
import re
import tempfile
import time
from collections.abc import Sequence

from cuda.core._cache import dependencies
from cuda.core._code import kernel_facts
from cuda.core._code.mangling import stable
from cuda.core._compiler.backends.advice import nvcc_hints
from cuda.core._compiler.backends.backend import Result
from cuda.core._compiler.backends.nvrtc_job import Job
from cuda.core._compiler.backends.nvrtc_session import as_cpp14, scan_headers
from cuda.core._compiler.headers import std_headers
from cuda.core._compiler.nvcc import installation
from cuda.core._compiler.nvcc.workspace import SOURCE, Workspace
from cuda.core._compiler.probing import type_learning, type_probe
from cuda.core._compiler.template_arguments import INT64
from cuda.core._driver.errors import NVRTCError
from cuda.core._support import tools

_COMPILATION_FAILED = 6  # NVRTC's status for it.
# As NVRTC allows, and as most projects' builds ask.
_ALWAYS = ("--expt-relaxed-constexpr", "--extended-lambda", "-Wno-deprecated-gpu-targets")
_NAME = "__cuda_core_name"


def build(job: Job, target: str, names: Sequence[str]) -> Result:
    with tempfile.TemporaryDirectory(prefix="cuda-core-nvcc-") as folder:
        return Session(job, folder).build(target, names)


class Parse:
    """A run to PTX in which a variable holds the address of each expression, and so shows its symbol."""

    def __init__(self, status: int, log: str, ptx: bytes, expressions: Sequence[str]) -> None:
        self.status, self.log, self.ptx = status, log, ptx
        symbols = re.findall(rf"{_NAME}(\d+) = (?:generic\()?([\w$]+)", ptx.decode("latin-1"))
        self._symbols: dict[str, str] = {expressions[int(number)]: symbol for number, symbol in symbols}

    def lowered(self, expression: str) -> str:
        return self._symbols.get(expression, "")


class Session:
    def __init__(self, job: Job, folder: str) -> None:
        self.job, self._nvcc, self._started = job, installation.find(), time.time_ns()
        installation.host_compiler()
        self.scan = scan_headers(job, [std_headers.FOLDER])
        self._workspace = Workspace(job, folder)

    def build(self, target: str, names: Sequence[str]) -> Result:
        # Host code that names an instance makes nvcc compile it, and is itself dropped.
        wanted = "".join(f"const volatile void* {_NAME}{n} = {_address(name)};\n" for n, name in enumerate(names))
        flags = [f"-{target}", "--keep", "-MD", "-MF", "headers", "-o", "code", *self._workspace.flags]
        status, log = self._run(flags, f'#line 1 "name expressions"\n{wanted}')
        if status:
            raise self._error(log)
        code, (headers, toolkit_headers) = self._workspace.read("code"), self._headers()
        ptx = self._workspace.read("source.ptx") if target == "cubin" else code if target == "ptx" else b""
        listing = self.parse("", names) if names or not ptx else None
        if listing and listing.status:
            raise self._error(listing.log)
        facts = kernel_facts.of_ptx(ptx or (listing.ptx if listing else b""))
        # The name of an unnamed namespace differs from run to run.
        real = {stable(symbol): symbol for symbol in facts}
        lowered = {
            name: real.get(stable(symbol), symbol) for name in names if listing and (symbol := listing.lowered(name))
        }
        if missing := [name for name in names if name not in lowered]:
            raise self._error(f"{missing[0]} is neither a kernel nor the address of a device variable.")
        answers = type_learning.ask(self, facts, lowered)
        facts = {symbol: known._replace(answer=answers.get(symbol)) for symbol, known in facts.items()}
        code, record = kernel_facts.attach(code + b"\0" * (target == "ptx"), target, facts)
        return Result(code, log, record, lowered, headers, toolkit_headers, installation.identity())

    def parse(self, appendix: str, expressions: Sequence[str]) -> Parse:
        variables = [
            f'extern "C" {{ __device__ const volatile void* {_NAME}{number} = {_address(expression)}; }}\n'
            for number, expression in enumerate(expressions)
        ]
        # Unlike NVRTC, nvcc gives the name only of a kernel that it compiles.
        appendix += type_probe.ANSWER_BODY if type_probe.is_mentioned(" ".join(expressions)) else ""
        flags = [flag for flag in self._workspace.flags if not re.match(r"--?(dlto|dlink-time-opt|gen-opt-lto)", flag)]
        status, log = self._run(["-ptx", "-w", "-o", "parsed", *as_cpp14(flags)], appendix + "\n" + "".join(variables))
        return Parse(status, log, b"" if status else self._workspace.read("parsed"), expressions)

    def _run(self, flags: Sequence[str], appendix: str) -> tuple[int, str]:
        self._workspace.write_source(appendix)
        status, log = tools.run([self._nvcc, *_ALWAYS, *flags, SOURCE], self._workspace.folder)
        return status, self._workspace.with_real_paths(log).replace(f'"{SOURCE}"', f'"{self.job.name}"')

    def _error(self, log: str) -> Exception:
        if problem := installation.problem(log):
            return RuntimeError(problem)
        lines = [f"{self.job.name} did not compile with nvcc:\n", log, *nvcc_hints(log)]
        return NVRTCError("\n".join(lines).rstrip(), _COMPILATION_FAILED)

    def _headers(self) -> tuple[list[dependencies.Dependency] | None, list[dependencies.Dependency]]:
        """Return the user's files, or None if they cannot be tracked, and those of the toolkit and the system.

        nvcc lists what it has read. Our own scan adds the places where a new file would be found first.
        """
        users = list(self.scan.dependencies(toolkit=False)) if self.scan.is_trackable else None
        seen = {os.path.realpath(path) for path, _, digest in users or () if digest}
        rule = os.fsdecode(self._workspace.read("headers")).partition(":")[2].replace("\\\n", " ")
        systems = tuple(f"{os.path.realpath(root)}/" for root in ("/usr/include", "/usr/lib", f"{self._nvcc}/../.."))
        others = []
        for word in re.findall(r"(?:\\ |\S)+", rule):
            path = self._workspace.with_real_paths(word.replace("\\ ", " "))
            if not os.path.isabs(path) or (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            if not (found := dependencies.read(path)) or os.stat(path).st_ctime_ns > self._started:
                users = None
            elif real.startswith(systems) or real.startswith(std_headers.FOLDER):
                others.append(found[0])
            elif users is not None:
                users.append(found[0])
        return users, others


def _address(expression: str) -> str:
    return f"(const volatile void*)({' '.join(expression.replace(INT64, 'long').splitlines())})"
