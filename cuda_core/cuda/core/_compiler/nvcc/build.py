"""Run nvcc on a job, and keep only the device code."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from cuda.core._cache import dependencies
from cuda.core._code import kernel_facts
from cuda.core._code.mangling import stable
from cuda.core._compiler.backends.advice import nvcc_hints
from cuda.core._compiler.backends.backend import Result
from cuda.core._compiler.backends.nvrtc_job import Job
from cuda.core._compiler.backends.nvrtc_session import as_cpp14
from cuda.core._compiler.nvcc import installation, search_path
from cuda.core._compiler.nvcc.workspace import SOURCE, STEM, Workspace
from cuda.core._compiler.probing import type_learning, type_probe
from cuda.core._compiler.template_arguments import INT64
from cuda.core._driver.errors import NVRTCError
from cuda.core._support import tools

_COMPILATION_FAILED = 6  # NVRTC's status for it.
# As NVRTC allows, and as most projects' builds ask.
_ALWAYS = ("--expt-relaxed-constexpr", "--extended-lambda", "-Wno-deprecated-gpu-targets")
_NAME = "__cuda_core_name"
_ARCH = re.compile(r"-arch=")
_SEED = re.compile(r"--?frandom-seed")
# The host code that nvcc generates registers each kernel, by its type, its C++ name and its symbol.
_STUB = f"{STEM}.cudafe1.stub.c"
_REGISTERED = re.compile(r"__cudaRegisterEntry\(\w+, \(\((void [^;]*)\)([\w:]+)\), (?!_Z)(\w+),")


def build(job: Job, target: str, names: Sequence[str]) -> Result:
    with tools.scratch_folder("cuda-core-nvcc-") as folder:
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
        self.scan = search_path.scan(job)
        self._workspace = Workspace(job, self.scan, folder)
        self._flags = [*self._workspace.flags, *_naming_flags(job)]

    def build(self, target: str, names: Sequence[str]) -> Result:
        # Host code that names an instance makes nvcc compile it, and is itself dropped.
        wanted = "".join(f"const volatile void* {_NAME}{n} = {_address(name)};\n" for n, name in enumerate(names))
        flags = [f"-{target}", "--keep", "-o", "code", *self._flags, *self._workspace.report_flags()]
        flags += [f"-Xcicc=--stub_file_name={_STUB}"] * (target != "cubin")
        status, log = self._run(flags, f'#line 1 "name expressions"\n{wanted}')
        if status:
            raise self._error(log)
        self._check_given_headers_won()
        code, (headers, toolkit_headers) = self._workspace.read("code"), self._headers()
        ptx = self._workspace.read(f"{STEM}.ptx") if target == "cubin" else code if target == "ptx" else b""
        listing = self.parse("", names) if names or not ptx else None
        if listing and listing.status:
            raise self._error(listing.log)
        facts = kernel_facts.of_ptx(ptx or (listing.ptx if listing else b""))
        # The names of static and unnamed things depend on the first external symbol, which an appendix can change.
        real = {stable(symbol): symbol for symbol in facts}
        lowered = {
            name: real.get(stable(symbol), symbol) for name in names if listing and (symbol := listing.lowered(name))
        }
        if missing := [name for name in names if name not in lowered]:
            raise self._error(f"{missing[0]} is neither a kernel nor the address of a device variable.")
        answers = type_learning.ask(self, facts, lowered, self._extern_c_kernels())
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
        flags = [flag for flag in self._flags if not re.match(r"--?(dlto|dlink-time-opt|gen-opt-lto)", flag)]
        status, log = self._run(["-ptx", "-w", "-o", "parsed", *as_cpp14(flags)], appendix + "\n" + "".join(variables))
        return Parse(status, log, b"" if status else self._workspace.read("parsed"), expressions)

    def _run(self, flags: Sequence[str], appendix: str) -> tuple[int, str]:
        self._workspace.write_source(appendix)
        command = [self._nvcc, *_ALWAYS, *flags, SOURCE]
        status, log = tools.run(command, self._workspace.folder, search_path.environment())
        return status, self._workspace.with_real_names(log)

    def _extern_c_kernels(self) -> dict[str, list[str]]:
        """Return expressions for each kernel whose symbol does not show its namespaces."""
        stub = Path(self._workspace.folder, _STUB)
        subjects = {}
        for kind, name, symbol in _REGISTERED.findall(stub.read_text("latin-1") if stub.exists() else ""):
            address = f"&::{name.removeprefix('::')}"
            both = f"static_cast<{kind}>({address})", address
            subjects[symbol] = [each.replace("_NV_ANON_NAMESPACE::", "") for each in both]
        return subjects

    def _check_given_headers_won(self) -> None:
        """A file that only a macro leads to was not redirected, so it takes its neighbour before one in `headers=`."""
        if self.scan.is_trackable or not self.job.headers:
            return
        scanned, installed = set(map(os.path.realpath, self.scan.first_route)), search_path.installed_roots()
        for path in map(os.path.realpath, self._workspace.files_read()):
            hidden = [name for name in self.job.headers if path.endswith(f"/{name}")]
            if hidden and path not in scanned and not path.startswith(installed):
                raise self._error(
                    f"It read {path} in place of headers[{hidden[0]!r}], from a file that a macro names. "
                    "Write that #include out, or rename one of the two."
                )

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
        others, installed = [], search_path.installed_roots()
        for path in self._workspace.files_read():
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            if not (found := dependencies.read(path)) or os.stat(path).st_ctime_ns > self._started:
                users = None
            elif real.startswith(installed):
                others.append(found[0])
            elif users is not None:
                users.append(found[0])
        return users, others


def _naming_flags(job: Job) -> list[str]:
    """Make static and unnamed things get the same symbols in each run, and for each architecture.

    nvcc derives them from the source's path and a random number. They must still differ between jobs that are linked.
    """
    common = job._replace(flags=[flag for flag in job.flags if not _ARCH.match(flag)])
    digest = hashlib.sha256(ascii(common).encode()).hexdigest()[:16]
    return [f"-Xcicc=--orig_src_path_name={digest}", *[f"--frandom-seed=s{digest}"] * (not job.has(_SEED))]


def _address(expression: str) -> str:
    return f"(const volatile void*)({' '.join(expression.replace(INT64, 'long').splitlines())})"
