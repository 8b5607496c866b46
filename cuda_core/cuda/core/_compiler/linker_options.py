"""The options of `Linker`."""

# ruff: noqa: RUF009
import dataclasses
import sys
import warnings
from collections.abc import Sequence

from cuda.core._compiler import toolkit
from cuda.core._compiler.flags import current_arch, option, tabulated
from cuda.core._support.values import encoded, flags_of, given

Text = str | Sequence[str]


@tabulated
@dataclasses.dataclass
class LinkerOptions:
    """How `Linker` links. An option left at None keeps the linker's default."""

    __module__ = "cuda.core"  # Pickles name the class by this, so they survive a move of this file.

    name: str | None = option(None, "The result's name.", default="<default linker>")
    arch: str | None = option(None, '"sm_90", or "compute_90" for PTX alone. Default: the current device.')
    max_register_count: int | None = option("-maxrregcount={value}", "Most registers that a thread may use.")
    time: bool | None = option("-time", "Add timings to the info log.")
    verbose: bool | None = option("-verbose", "Add details to the info log.")
    link_time_optimization: bool | None = option("-lto", 'Optimize across inputs. Needed for "ltoir" inputs.')
    ptx: bool | None = option("-ptx", "Stop at PTX. Needs `link_time_optimization`.")
    optimization_level: int | None = option("-O{value}", "0 or 3.")
    debug: bool | None = option("-g", "Add debug information.")
    lineinfo: bool | None = option("-lineinfo", "Add line numbers for profilers.")
    ftz: bool | None = option("-ftz={bit}", "Flush float32 denormals to zero.")
    prec_div: bool | None = option("-prec-div={bit}", "IEEE float32 division (default on).")
    prec_sqrt: bool | None = option("-prec-sqrt={bit}", "IEEE float32 roots (default on).")
    fma: bool | None = option("-fma={bit}", "Fuse multiplies and adds (default on).")
    kernels_used: Text | None = option("-kernels-used={value}", "Kernels to keep; the others may be dropped.")
    variables_used: Text | None = option("-variables-used={value}", "Variables to keep; the others may be dropped.")
    optimize_unused_variables: bool | None = option("-optimize-unused-variables", "Drop variables no kernel uses.")
    ptxas_options: Text | None = option("-Xptxas={value}", "Flags for the assembler.")
    split_compile: int | None = option("-split-compile={value}", "Optimizer threads; 0 is one per processor.")
    split_compile_extended: int | None = option(
        "-split-compile-extended={value}", "Threads for a wider split under LTO, which may slow the code down."
    )
    no_cache: bool | None = option("-no-cache", "Bypass nvJitLink's own cache.")
    numba_debug: bool | None = option(None, "Deprecated and without effect: set it in `ProgramOptions`.")
    incremental: bool | None = option("-r", "Leave references open for a later link. Needs nvJitLink 13.2.")

    def __post_init__(self) -> None:
        given(self)  # This raises if an option that takes one value has several.
        if self.numba_debug is not None:
            message = "LinkerOptions.numba_debug is deprecated: linkers ignore it. Use ProgramOptions.numba_debug."
            is_in_init = sys._getframe(1).f_code is type(self).__init__.__code__  # The native constructor has no frame.
            warnings.warn(message, DeprecationWarning, stacklevel=3 if is_in_init else 2)

    def as_bytes(self, backend: str = "nvjitlink") -> list[bytes]:
        """Return the flags for nvJitLink, the only backend that takes text."""
        if backend != "nvjitlink" and str(backend).lower() != "nvjitlink":
            raise ValueError(f'backend must be "nvjitlink", not {backend!r}.')
        return encoded(nvjitlink_flags(self))


def nvjitlink_flags(options: LinkerOptions) -> list[str]:
    version = toolkit.identify("nvJitLink").version
    flags = flags_of(options, options.arch or current_arch())
    if options.no_cache and version < (12, 5):  # It has no cache to turn off.
        flags.remove("-no-cache")
    if options.incremental:
        if options.ptx:
            raise ValueError("An incremental link cannot stop at PTX: set only one of incremental and ptx.")
        if version < (13, 2):
            raise RuntimeError(f"incremental needs nvJitLink 13.2 or newer, but {version[0]}.{version[1]} was found.")
        # nvJitLink's cache mishandles partial LTO links before 13.6.
        if options.link_time_optimization and not options.no_cache and version < (13, 6):
            flags.append("-no-cache")
    return flags
