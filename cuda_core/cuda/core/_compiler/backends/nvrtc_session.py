"""Run NVRTC on a job, with the headers that the job needs."""

import re
from collections.abc import Sequence

from cuda.core._compiler import toolkit
from cuda.core._compiler.backends import nvrtc_api
from cuda.core._compiler.backends.backend import OwnedHandle, Result
from cuda.core._compiler.backends.nvrtc_job import (
    BUNDLED_HEADERS,
    DIALECT,
    INCLUDE_PATH,
    MAKES_PCH,
    OLD_DIALECT,
    PRE_INCLUDE,
    UNCACHEABLE,
    USES_FILES,
    Job,
)
from cuda.core._compiler.headers import header_copies, includes, pch, pch_prefix, std_headers

_REAL_ARCH = re.compile(r"^((?:-arch=|--gpu-architecture=)?)(?:sm|lto)_(?=\d+[a-z]?$)")


def scan_headers(job: Job, toolkit_dirs: Sequence[str]) -> includes.Scan:
    """Find every header that the job can reach."""
    bundled = [path for root in job.values(BUNDLED_HEADERS) for path in (root, f"{root}/cccl")]
    scan = includes.Scan(header_copies.with_neighbours(job.headers), job.values(INCLUDE_PATH) + bundled, toolkit_dirs)
    beside = not any(flag.endswith("-no-source-include") for flag in job.flags)
    # The flags are scanned too, for the macros that they define.
    source = "\n".join([*job.flags, job.source])
    scan.follow(job.name, source, job.values(PRE_INCLUDE), beside_includer=beside)
    return scan


def as_cpp14(flags: Sequence[str]) -> list[str]:
    """The probe of types is C++14, which reads an older declaration the same way."""
    return [flag[:-2] + "14" if OLD_DIALECT.match(flag) else flag for flag in flags]


class Session:
    """A job with its headers found, ready to be run once or several times."""

    def __init__(self, job: Job) -> None:
        self.job, self.compiler = job, toolkit.load("nvrtc")
        folders = [std_headers.FOLDER, *self.compiler.include_dirs]
        self.scan = scan_headers(job, folders)
        self.supplied_names: set[str] = set()  # The standard names that the source uses without their header.
        self._copies = header_copies.Copies(self.scan)
        # NVRTC before 12.9 has no cache of its own to turn off.
        self.flags = [flag for flag in job.flags if flag != "--no-cache" or self.compiler.version >= (12, 9)]
        # And it tells an Array the line of an access only in C++20.
        if self.compiler.version < (12, 9) and "cuda_core/array" in self.scan.found and not job.has(DIALECT):
            self.flags.append("--std=c++20")
        for name in job.values(PRE_INCLUDE):
            old, new = f"--pre-include={name}", f"--pre-include={self._copies.pre_include(name)}"
            self.flags = [new if flag == old else flag for flag in self.flags]
        self.flags += [f"--include-path={folder}" for folder in folders]

    def create(self, source: str) -> OwnedHandle:
        return nvrtc_api.create(
            self.job.name, self._copies.rewrite_includes(source), self._copies.headers | std_headers.PRELUDE
        )

    def run(self, expressions: Sequence[str], appendix: str = "", handle: OwnedHandle | None = None) -> nvrtc_api.Run:
        """Compile the source followed by `appendix`, or else `handle`, which `create` gave.

        If the compile fails for want of standard names that nvcc would know, it is run again with them defined.
        """
        is_first = True
        while True:
            flags = [*std_headers.flags_for(self.supplied_names), *self.flags]
            if handle:
                # The handle keeps its name expressions from the first attempt.
                run = nvrtc_api.Run(handle, flags, expressions if is_first else ())
            else:
                run = self._run_with(flags, expressions, appendix)
            if not run.status or not (missed := std_headers.missed_names(run.log) - self.supplied_names):
                return run
            self.supplied_names |= missed
            is_first = False

    def _run_with(self, flags: list[str], expressions: Sequence[str], appendix: str) -> nvrtc_api.Run:
        def attempt(source: str, more_flags: Sequence[str]) -> nvrtc_api.Run:
            return nvrtc_api.Run(self.create(source + appendix), [*flags, *more_flags], expressions)

        if self.job.has(UNCACHEABLE) or not self.scan.is_trackable or self.compiler.version < (12, 8):
            run = pch.compile_with(None, self.job.source, attempt)
            # The user's own precompiled header may not have fitted into NVRTC's heap at the first attempt.
            has_grown = self.job.has(MAKES_PCH) and self.compiler.version >= (12, 8) and run.grow_pch_heap()
            return attempt(self.job.source, ()) if has_grown else run
        return pch.compile_with(pch_prefix.Environment(self.job.name, flags, self.scan), self.job.source, attempt)

    def quiet_flags(self) -> list[str]:
        """The flags, changed so that no file is written and the assembler does not run."""
        flags = [*std_headers.flags_for(self.supplied_names), *self.flags]
        return [_REAL_ARCH.sub(r"\1compute_", flag) for flag in flags if not USES_FILES.match(flag)]

    def parse(self, appendix: str, expressions: Sequence[str]) -> nvrtc_api.Run:
        """Run only the front end, on the source followed by `appendix`."""
        flags = [*as_cpp14(self.quiet_flags()), "--disable-warnings"]
        if self.compiler.version >= (12, 9):
            flags += ["--fdevice-syntax-only"]
        return nvrtc_api.Run(self.create(self.job.source + appendix), flags, expressions)

    def result(self, run: nvrtc_api.Run, code: bytes, lowered: dict[str, str], types: str) -> Result:
        headers = self.scan.dependencies(toolkit=False) if self.scan.is_trackable else None
        return Result(code, run.log, types, lowered, headers, self.scan.dependencies(toolkit=True))

    def check(self, run: nvrtc_api.Run) -> None:
        """Raise `NVRTCError` if the run failed, with its log and any advice."""
        if run.status:
            from cuda.core._compiler.backends.advice import hints

            folders = [*self.job.values(INCLUDE_PATH), *self.compiler.include_dirs]
            advice = "\n".join(hints(run.log, self.job.source, self.scan.found, folders, self.compiler.version[0]))
            raise nvrtc_api.error(run.status, f"{self.job.name} did not compile:\n\n{run.log}\n{advice}".rstrip())
