"""Compile with NVRTC. The modules that run it are imported inside methods, because a hit in the cache needs none."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from cuda.core._cache import default_cache
from cuda.core._cache.dependencies import Dependency
from cuda.core._code import source_text
from cuda.core._compiler import toolkit
from cuda.core._compiler.backends.backend import Backend, OwnedHandle, Result
from cuda.core._compiler.backends.nvrtc_job import MAKES_PCH, RECORDS_FOLDER, UNCACHEABLE, Job
from cuda.core._compiler.headers import std_headers
from cuda.core._compiler.program_options import DEFAULT_NAME, nvrtc_flags
from cuda.core._support.enums import CompilerBackendType
from cuda.core._support.lazy import LazyModule

_includes = LazyModule("cuda.core._compiler.headers.includes")


class NvrtcBackend(Backend):
    code_type = "c++"
    targets = ("cubin", "ptx", "ltoir")
    options_that_read = ("include_path", "pre_include", "pch", "use_pch", "pch_dir")
    options_that_write = ("create_pch", "time", "fdevice_time_trace")
    kind = CompilerBackendType.NVRTC
    library = "nvrtc"
    _handle_has_compiled = False

    def describe(self, target: str, names: Sequence[str], compiler: toolkit.Compiler | None) -> Any:
        job = self._job(target)
        if compiler is None:
            return (job.name, self.code, job.flags, job.headers), target, names
        if job.has(UNCACHEABLE):
            return None
        return (job, std_headers.FOLDER, compiler.include_dirs, job.has(RECORDS_FOLDER) and os.getcwd()), target, names

    def check_names(self, name_expressions: Any) -> dict[str | bytes, str]:
        items = [name_expressions] if isinstance(name_expressions, (str, bytes)) else list(name_expressions or ())
        for item in items:
            if not isinstance(item, str | bytes):
                raise TypeError(f"A name expression must be str or bytes, not {type(item).__name__}.")
            if "\0" in os.fsdecode(item):
                raise ValueError(f"The name expression {item!r} has a NUL character.")
        return {item: os.fsdecode(item) for item in items}

    def null_handle(self) -> Any:
        return toolkit.bindings("nvrtc").nvrtcProgram(0)

    def user_headers(self) -> list[Dependency] | None:
        # The flags can define macros, and one that names a pre-include has the word "include" in it.
        if _includes.stands_alone("\n".join([*nvrtc_flags(self.options), self.code])):
            return []
        from cuda.core._compiler.backends.nvrtc_session import scan_headers

        scan = scan_headers(self._job(), ())
        return scan.dependencies(toolkit=False) if scan.is_trackable else None

    def _job(self, target: str = "") -> Job:
        options = self.options
        flags = [flag.strip() for flag in nvrtc_flags(options)]  # NVRTC ignores this space too.
        if target == "ltoir" and not options.link_time_optimization and "-dlto" not in flags:
            flags.append("--dlink-time-opt")
        name = options.name if type(options.name) is str else os.fsdecode(options.name or "")
        given = options.headers
        headers = {path: source_text.clean(text, path) for path, text in given.items()} if given else {}
        return Job(name, self._debug_source if options.debug else self.code, flags, headers)

    @functools.cached_property
    def _debug_source(self) -> str:
        """The code for a debug build, pointing to a copy on disk if a debugger would have no file to show."""
        if self.options.name == DEFAULT_NAME and not self.options.no_cache:
            path = default_cache.keep_file(source_text.encode(self.code))
            if path and path.isprintable() and not {'"', "\\"} & set(path):
                return f'#line 1 "{path}"\n{self.code}'
        return str(self.code)

    def _create(self) -> OwnedHandle:
        from cuda.core._compiler.backends.nvrtc_session import Session

        return Session(job := self._job()).create(job.source)

    def _build(self, target: str, names: Sequence[str], handle: OwnedHandle | None) -> Result:
        from cuda.core._code import kernel_facts
        from cuda.core._compiler.backends.nvrtc_session import Session
        from cuda.core._compiler.probing import type_learning

        session = Session(self._job(target))
        # NVRTC takes no name expressions for a handle that it has compiled.
        if handle and not (names and self._handle_has_compiled):
            self._handle_has_compiled = True
            run, answers = session.run(names, handle=handle), None
        else:
            run, answers = type_learning.run_with_probe(session, names)
        session.check(run)
        self.pch_status = run.pch_status() if session.job.has(MAKES_PCH) else None
        code, lowered = run.output(target.upper()), {name: run.lowered(name) for name in names}
        facts = type_learning.complete(session, run, lowered, answers) if code else {}
        code, record = kernel_facts.attach(code, target, facts)
        return session.result(run, code, lowered, record)
