"""One request to NVRTC: its source, its flags and the headers that it reaches."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.core._compiler import toolkit
from cuda.core._compiler.backends import nvrtc_api
from cuda.core._compiler.backends.backend import Native, Result
from cuda.core._compiler.headers import header_copies, includes, pch, pch_prefix, std_headers

# Flags are matched rather than options, because extra_flags can hold any of them.
MAKES_PCH = re.compile(r"--?(pch|create-pch)(=|$)")
USES_FILES = re.compile(r"--?(time|fdevice-time-trace|pch|create-pch|use-pch)(=| |$)")
UNCACHEABLE = re.compile(rf"{USES_FILES.pattern}|--?no-cache$")
RECORDS_FOLDER = re.compile(r"-G$|-lineinfo$|--device-debug$|--generate-line-info$")
_INCLUDE_PATH = re.compile(r"(?:--include-path|-I)(=|\s*)(.*)", re.DOTALL)
_PRE_INCLUDE = re.compile(r"(?:--pre-include|-include)(=|\s*)(.*)", re.DOTALL)
_BUNDLED_HEADERS = re.compile(r"--use-bundled-headers(=)(.*)", re.DOTALL)


class Job(NamedTuple):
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
        scan = includes.Scan(
            header_copies.with_neighbours(self.headers), self.values(_INCLUDE_PATH) + bundled, toolkit_dirs
        )
        beside = not any(flag.endswith("-no-source-include") for flag in self.flags)
        # The flags are scanned too, for the macros that they define.
        source = "\n".join([*self.flags, self.source])
        scan.follow(self.name, source, self.values(_PRE_INCLUDE), beside_includer=beside)
        return scan

    def describe(self, compiler: toolkit.Compiler) -> Any:
        return self, std_headers.FOLDER, compiler.include_dirs, self.has(RECORDS_FOLDER) and os.getcwd()


class Session:
    """A job with its headers found, ready to be run once or several times."""

    def __init__(self, job: Job) -> None:
        self.job, self.compiler = job, toolkit.load("nvrtc")
        folders = [std_headers.FOLDER, *self.compiler.include_dirs]
        self.scan = job.scan(folders)
        self.supplied: set[str] = set()  # The names that the source has been found to use without a header.
        self._copies = header_copies.Copies(self.scan)
        # NVRTC before 12.9 has no cache of its own to turn off.
        self.flags = [flag for flag in job.flags if flag != "--no-cache" or self.compiler.version >= (12, 9)]
        for name in job.values(_PRE_INCLUDE):
            old, new = f"--pre-include={name}", f"--pre-include={self._copies.pre_include(name)}"
            self.flags = [new if flag == old else flag for flag in self.flags]
        self.flags += [f"--include-path={folder}" for folder in folders]

    def create(self, source: str) -> Native:
        return nvrtc_api.create(self.job.name, self._copies.respell(source), self._copies.headers | std_headers.PRELUDE)

    def run(self, expressions: Sequence[str], appendix: str = "", native: Native | None = None) -> nvrtc_api.Run:
        """Compile the source followed by `appendix`, or else `native`, which `create` gave."""
        is_first = True
        while True:
            flags = [*std_headers.flags_for(self.supplied), *self.flags]
            if native:
                # The handle keeps its name expressions from the first attempt.
                run = nvrtc_api.Run(native, flags, expressions if is_first else ())
            else:
                run = self._run_with(flags, expressions, appendix)
            if not run.status or not (missed := std_headers.missed_names(run.log) - self.supplied):
                return run
            self.supplied |= missed
            is_first = False

    def _run_with(self, flags: list[str], expressions: Sequence[str], appendix: str) -> nvrtc_api.Run:
        def attempt(source: str, more_flags: Sequence[str]) -> nvrtc_api.Run:
            return nvrtc_api.Run(self.create(source + appendix), [*flags, *more_flags], expressions)

        if self.job.has(UNCACHEABLE) or not self.scan.is_trackable or self.compiler.version < (12, 8):
            run = pch.compile_with(None, self.job.source, attempt)
            return attempt(self.job.source, ()) if self.job.has(MAKES_PCH) and run.grow_pch_heap() else run
        return pch.compile_with(pch_prefix.Context(self.job.name, flags, self.scan), self.job.source, attempt)

    def result(self, run: nvrtc_api.Run, code: bytes, lowered: dict[str, str], types: str) -> Result:
        headers = self.scan.dependencies(toolkit=False) if self.scan.is_trackable else None
        return Result(code, run.log, types, lowered, headers, self.scan.dependencies(toolkit=True))

    def check(self, run: nvrtc_api.Run) -> None:
        if run.status:
            from cuda.core._compiler.backends.advice import hints

            folders = [*self.job.values(_INCLUDE_PATH), *self.compiler.include_dirs]
            advice = "\n".join(hints(run.log, self.job.source, self.scan.found, folders, self.compiler.version[0]))
            raise nvrtc_api.error(run.status, f"{self.job.name} did not compile:\n\n{run.log}\n{advice}".rstrip())
