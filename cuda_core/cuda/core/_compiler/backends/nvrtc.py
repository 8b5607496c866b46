"""Compile CUDA C++."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from cuda.core._cache import default_cache
from cuda.core._cache.dependencies import Dependency
from cuda.core._code import source_text
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend, Native, Result
from cuda.core._compiler.backends.nvrtc_job import MAKES_PCH, RECORDS_FOLDER, UNCACHEABLE, Job, Session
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
        # A hit in the cache needs neither of these.
        from cuda.core._code import kernel_facts
        from cuda.core._compiler.probing import type_learning

        session = Session(self._job(target))
        # NVRTC takes no name expressions for a handle that it has compiled.
        if native and not (names and self._handle_is_spent):
            self._handle_is_spent = True
            run, answers = session.run(names, native=native), None
        else:
            run, answers = type_learning.run_with_probe(session, names)
        session.check(run)
        self.pch_status = run.pch_status() if session.job.has(MAKES_PCH) else None
        code, lowered = run.output(target.upper()), {name: run.lowered(name) for name in names}
        facts = type_learning.complete(session, run, lowered, answers) if code else {}
        code, record = kernel_facts.attach(code, target, facts)
        return session.result(run, code, lowered, record)
