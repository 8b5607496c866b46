"""Compile CUDA C++."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.core._compiler import (
    default_cache,
    includes,
    kernel_facts,
    nvrtc_api,
    pch,
    ptx,
    source_text,
    toolkit,
    type_probe,
)
from cuda.core._compiler.backend import Backend, Native, Result, cached
from cuda.core._compiler.dependencies import Dependency, unchanged
from cuda.core._compiler.program_options import DEFAULT_NAME, nvrtc_flags
from cuda.core._compiler.std_headers import STD_HEADERS
from cuda.core._support.enums import CompilerBackendType

# Flags are matched rather than options, because extra_flags can hold any of them.
_MAKES_PCH = re.compile(r"--?(pch|create-pch)(=|$)")
_USES_FILES = re.compile(r"--?(time|fdevice-time-trace|pch|create-pch|use-pch)(=| |$)")
_UNCACHEABLE = re.compile(rf"{_USES_FILES.pattern}|--?no-cache$")
_RECORDS_FOLDER = re.compile(r"-G$|-lineinfo$|--device-debug$|--generate-line-info$")
_INCLUDE_PATH = re.compile(r"(?:--include-path|-I)(=|\s*)(.*)", re.DOTALL)
_PRE_INCLUDE = re.compile(r"(?:--pre-include|-include)(=|\s*)(.*)", re.DOTALL)
_BUNDLED_HEADERS = re.compile(r"--use-bundled-headers(=)(.*)", re.DOTALL)
_STD_HEADERS_DIGEST = default_cache.make_key(STD_HEADERS)


class _Job(NamedTuple):
    name: str
    source: str
    flags: list[str]
    headers: dict[str, str]

    def values(self, pattern: re.Pattern[str]) -> list[str]:
        """Return the values of a flag, whether joined to it or following it."""
        pairs = zip(self.flags, [*self.flags[1:], ""], strict=False)
        return [found[2] if any(found.groups()) else after for flag, after in pairs if (found := pattern.match(flag))]

    def has(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, self.flags))

    def scan(self, toolkit_dirs: Sequence[str]) -> includes.Scan:
        bundled = [path for root in self.values(_BUNDLED_HEADERS) for path in (root, f"{root}/cccl")]
        scan = includes.Scan(self.headers, self.values(_INCLUDE_PATH) + bundled, toolkit_dirs)
        beside = not any(flag.endswith("-no-source-include") for flag in self.flags)
        # The flags are scanned too, for the macros that they define.
        source = "\n".join([*self.flags, self.source])
        scan.follow(self.name, source, self.values(_PRE_INCLUDE), beside_includer=beside)
        return scan

    def describe(self, compiler: toolkit.Compiler) -> Any:
        return self, _STD_HEADERS_DIGEST, compiler.include_dirs, self.has(_RECORDS_FOLDER) and os.getcwd()


class _Session:
    """A job with its headers found, ready to be run once or several times."""

    def __init__(self, job: _Job) -> None:
        self.job, self.compiler = job, toolkit.load("nvrtc")
        self.scan = job.scan(self.compiler.include_dirs)
        # NVRTC before 12.9 has no cache of its own to turn off.
        self.flags = [flag for flag in job.flags if flag != "--no-cache" or self.compiler.version >= (12, 9)]
        self.flags += [f"--include-path={folder}" for folder in self.compiler.include_dirs]

    def create(self, source: str) -> Native:
        return nvrtc_api.create(self.job.name, source, self.scan.in_memory)

    def run(self, expressions: Sequence[str], appendix: str = "") -> nvrtc_api.Run:
        def attempt(source: str, flags: Sequence[str]) -> nvrtc_api.Run:
            return nvrtc_api.Run(self.create(source + appendix), [*self.flags, *flags], expressions)

        if self.job.has(_UNCACHEABLE) or not self.scan.is_trackable or self.compiler.version < (12, 8):
            run = pch.compile_with(None, self.job.source, attempt)
            return attempt(self.job.source, ()) if self.job.has(_MAKES_PCH) and run.grow_pch_heap() else run
        files = [(path, digest) for path, _, digest in self.scan.dependencies(toolkit=False)]
        context = self.flags, self.scan.in_memory, files, os.path.dirname(self.job.name), os.getcwd()
        return pch.compile_with(context, self.job.source, attempt)

    def result(self, run: nvrtc_api.Run, code: bytes, lowered: dict[str, str], types: dict[str, str]) -> Result:
        headers = self.scan.dependencies(toolkit=False) if self.scan.is_trackable else None
        kinds = ptx.parameter_kinds(run.output("PTX"))
        return Result(code, run.log, kinds, types, lowered, headers, self.scan.dependencies(toolkit=True))

    def check(self, run: nvrtc_api.Run) -> None:
        if run.status:
            from cuda.core._compiler.advice import hints

            folders = [*self.job.values(_INCLUDE_PATH), *self.compiler.include_dirs]
            advice = "\n".join(hints(run.log, self.job.source, self.scan.found, folders, self.compiler.version[0]))
            raise nvrtc_api.error(run.status, f"{self.job.name} did not compile:\n\n{run.log}\n{advice}".rstrip())


class NvrtcBackend(Backend):
    code_type = "c++"
    targets = ("cubin", "ptx", "ltoir")
    _handle_is_spent = False

    @property
    def kind(self) -> CompilerBackendType:
        return CompilerBackendType.NVRTC

    def describe(self, target: str, names: Sequence[str], compiler: toolkit.Compiler | None) -> Any:
        job = self._job(target)
        if compiler is None:
            return job._replace(source=self.code), target, names
        return job.describe(compiler), target, names

    def is_cacheable(self) -> bool:
        return not self._job().has(_UNCACHEABLE)

    def is_repeatable(self) -> bool:
        return self.is_cacheable() and not self._job().has(_RECORDS_FOLDER)

    def null_handle(self) -> Any:
        return toolkit.bindings("nvrtc").nvrtcProgram(0)

    def user_headers(self) -> list[Dependency] | None:
        scan = self._job().scan(())
        return scan.dependencies(toolkit=False) if scan.is_trackable else None

    def facts(self, result: Result) -> kernel_facts.Facts:
        facts = super().facts(result)
        wanted = [s for s in result.kinds if s not in result.types and kernel_facts.can_be_probed(s, result.lowered)]
        if (wanted or not result.kinds) and result.headers is not None:
            job = self._job()
            job = job._replace(flags=[flag for flag in job.flags if not _UNCACHEABLE.match(flag)])
            extras = {"files": result.headers, "symbols": wanted or None, "lowered": result.lowered}
            facts["sources"].append(job._asdict() | extras)
        return facts

    def _job(self, target: str = "") -> _Job:
        flags = [flag.strip() for flag in nvrtc_flags(self.options)]  # As NVRTC does.
        if target == "ltoir" and not self.options.link_time_optimization and "-dlto" not in flags:
            flags.append("--dlink-time-opt")
        headers = {name: source_text.clean(text, name) for name, text in (self.options.headers or {}).items()}
        return _Job(os.fsdecode(self.options.name or ""), self._source, flags, headers)

    @functools.cached_property
    def _source(self) -> str:
        """The code, pointing to a copy on disk if a debugger will want to show it."""
        if self.options.debug and self.options.name == DEFAULT_NAME and not self.options.no_cache:
            path = default_cache.keep_file(source_text.encode(self.code))
            if path and path.isprintable() and not {'"', "\\"} & set(path):
                return f'#line 1 "{path}"\n{self.code}'
        return str(self.code)

    def _create(self) -> Native:
        return _Session(self._job()).create(self._source)

    def _build(self, target: str, names: Sequence[str], native: Native | None) -> Result:
        session, run, types = _Session(self._job(target)), None, {}
        # NVRTC takes no name expressions for a handle that it has compiled.
        if native and not (names and self._handle_is_spent):
            self._handle_is_spent = True
            run = nvrtc_api.Run(native, session.flags, names)
        elif not session.job.has(_USES_FILES) and (guesses := type_probe.guess_c_kernels(self.code)):
            probe = type_probe.Probe(guesses)
            run = session.run(list(dict.fromkeys([*names, *probe.expressions])), probe.text)
            if type_probe.is_blamed(run.log):
                run = None
            elif not run.status:
                types = probe.answers({expression: run.lowered(expression) for expression in probe.expressions})
        run = run or session.run(names)
        session.check(run)
        self.pch_status = run.pch_status() if session.job.has(_MAKES_PCH) else None
        return session.result(run, run.output(target.upper()), {name: run.lowered(name) for name in names}, types)


def learn_types(source: dict[str, Any], symbols: Sequence[str]) -> dict[str, str]:
    """Compile a source again, only for its kernels' types. Nothing is learnt if it would no longer read the same."""
    if not unchanged(source["files"]):
        return {}
    job = _Job(*(source[field] for field in _Job._fields))
    expressions = {symbol: expression for expression, symbol in source["lowered"].items()}
    probe = type_probe.Probe(
        [symbol for symbol in symbols if symbol not in expressions],
        [expressions[symbol] for symbol in symbols if symbol in expressions],
    )

    def build() -> Result:
        session = _Session(job)
        if session.compiler.version >= (12, 9):
            session.flags.append("--fdevice-syntax-only")
        run = nvrtc_api.Run(session.create(job.source + probe.text), session.flags, probe.expressions)
        types = {} if run.status else probe.answers({name: run.lowered(name) for name in probe.expressions})
        return session.result(run, b"", {}, types)

    try:
        return cached("nvrtc", lambda compiler: (job.describe(compiler), probe.expressions), build).types
    except RuntimeError:  # The code was unpickled where there is no NVRTC.
        return {}
