"""The compiler flags that `python -m cuda.core compile` and the `%%cuda` magic both take."""

import argparse
from typing import Any

from cuda.core._compiler.flags import current_arch
from cuda.core._driver.errors import CUDAError

_SWITCH = {"action": "store_const", "const": True}
# Each flag sets the field of ProgramOptions that is its key.
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "arch": ("--arch", {"help": "such as sm_90, or sm_80,sm_90 for a fatbin; by default the current device's"}),
    "compiler": ("--compiler", {"choices": ["nvrtc", "nvcc"], "help": "by default nvcc only if there is host code"}),
    "define_macro": ("-D", {"action": "append", "metavar": "NAME[=VALUE]", "help": "define a macro"}),
    "include_path": ("-I", {"action": "append", "metavar": "FOLDER", "help": "look for headers here"}),
    "std": ("--std", {"help": "the C++ dialect, such as c++20"}),
    "use_fast_math": ("--fast-math", {**_SWITCH, "help": "trade float32 accuracy for speed"}),
    "lineinfo": ("--lineinfo", {**_SWITCH, "help": "add line numbers for profilers"}),
    "check_bounds": ("--no-bounds-check", {**_SWITCH, "const": False, "help": "trust every index"}),
    "extra_flags": ("-X", {"action": "append", "metavar": "FLAG", "help": "any other flag: -X=--maxrregcount=32"}),
}


def add_compiler_flags(parser: argparse.ArgumentParser) -> None:
    for field, (flag, settings) in _FLAGS.items():
        parser.add_argument(flag, dest=field, **settings)


def compiler_options(arguments: argparse.Namespace, without_gpu: str) -> dict[str, Any]:
    """Return the options that the flags ask for. `without_gpu` is the advice if no device gives the architecture."""
    options = {field: value for field in _FLAGS if (value := getattr(arguments, field)) is not None}
    if "," in options.get("arch", ""):
        options["arch"] = options["arch"].split(",")
    if "arch" not in options:
        try:
            options["arch"] = current_arch()
        except CUDAError as error:
            reason = str(error).rpartition("\n")[0]
            raise CUDAError(f"{reason}\n{without_gpu}", error.code) from None
    return options
