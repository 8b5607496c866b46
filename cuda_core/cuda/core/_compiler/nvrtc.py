"""Compile CUDA C++."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from cuda.core._compiler import default_cache, kernel_facts, source_text, toolkit, type_probe
from cuda.core._compiler.backend import Backend, Native, Result, cached
from cuda.core._compiler.dependencies import Dependency, unchanged
from cuda.core._compiler.nvrtc_job import MAKES_PCH, RECORDS_FOLDER, UNCACHEABLE, USES_FILES, Job, Session
from cuda.core._compiler.program_options import DEFAULT_NAME, nvrtc_flags
from cuda.core._support.enums import CompilerBackendType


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
        return not self._job().has(UNCACHEABLE)

    def is_repeatable(self) -> bool:
        return self.is_cacheable() and not self._job().has(RECORDS_FOLDER)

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
            job = job._replace(flags=[flag for flag in job.flags if not UNCACHEABLE.match(flag)])
            extras = {"files": result.headers, "symbols": wanted or None, "lowered": result.lowered}
            facts["sources"].append(job._asdict() | extras)
        return facts

    def _job(self, target: str = "") -> Job:
        flags = [flag.strip() for flag in nvrtc_flags(self.options)]  # As NVRTC does.
        if target == "ltoir" and not self.options.link_time_optimization and "-dlto" not in flags:
            flags.append("--dlink-time-opt")
        headers = {name: source_text.clean(text, name) for name, text in (self.options.headers or {}).items()}
        return Job(os.fsdecode(self.options.name or ""), self._source, flags, headers)

    @functools.cached_property
    def _source(self) -> str:
        """The code, pointing to a copy on disk if a debugger will want to show it."""
        if self.options.debug and self.options.name == DEFAULT_NAME and not self.options.no_cache:
            path = default_cache.keep_file(source_text.encode(self.code))
            if path and path.isprintable() and not {'"', "\\"} & set(path):
                return f'#line 1 "{path}"\n{self.code}'
        return str(self.code)

    def _create(self) -> Native:
        return Session(self._job()).create(self._source)

    def _build(self, target: str, names: Sequence[str], native: Native | None) -> Result:
        session, run, types = Session(self._job(target)), None, {}
        # NVRTC takes no name expressions for a handle that it has compiled.
        if native and not (names and self._handle_is_spent):
            self._handle_is_spent = True
            run = session.run(names, native=native)
        elif not session.job.has(USES_FILES) and (guesses := type_probe.guess_c_kernels(self.code)):
            probe = type_probe.Probe(guesses)
            run = session.run(list(dict.fromkeys([*names, *probe.expressions])), probe.text)
            if type_probe.is_blamed(run.log):
                run = None
            elif not run.status:
                types = probe.answers({expression: run.lowered(expression) for expression in probe.expressions})
        run = run or session.run(names)
        session.check(run)
        self.pch_status = run.pch_status() if session.job.has(MAKES_PCH) else None
        return session.result(run, run.output(target.upper()), {name: run.lowered(name) for name in names}, types)


def learn_types(source: dict[str, Any], symbols: Sequence[str]) -> dict[str, str]:
    """Compile a source again, only for its kernels' types. Nothing is learnt if it would no longer read the same."""
    if not unchanged(source["files"]):
        return {}
    job = Job(*(source[field] for field in Job._fields))
    expressions = {symbol: expression for expression, symbol in source["lowered"].items()}
    probe = type_probe.Probe(
        [symbol for symbol in symbols if symbol not in expressions],
        [expressions[symbol] for symbol in symbols if symbol in expressions],
    )

    def build() -> Result:
        session = Session(job)
        if session.compiler.version >= (12, 9):
            session.flags.append("--fdevice-syntax-only")
        run = session.run(probe.expressions, probe.text)
        types = {} if run.status else probe.answers({name: run.lowered(name) for name in probe.expressions})
        return session.result(run, b"", {}, types)

    try:
        return cached("nvrtc", lambda compiler: (job.describe(compiler), probe.expressions), build).types
    except RuntimeError:  # The code was unpickled where there is no NVRTC.
        return {}
