"""A private folder that holds a job as nvcc is to see it.

nvcc splits its arguments at commas, and passes them to its own programs through a shell. So none of the user's text is
put on its command line unless it is plain: macros and folders reach the preprocessor in files.
"""

import os
import re
from pathlib import Path

from cuda.core._code import source_text
from cuda.core._compiler.backends.nvrtc_job import INCLUDE_PATH, PRE_INCLUDE, Job
from cuda.core._compiler.headers import std_headers
from cuda.core._compiler.headers.includes import Scan
from cuda.core._compiler.nvcc import search_path
from cuda.core._compiler.nvcc.search_path import SYSTEM_INCLUDE, absolute
from cuda.core._compiler.nvcc.sources import Sources

# The texts lie this deep, so that an #include of "../x.h" finds nothing outside the private folder.
_TEXTS = "_/" * 32
STEM = "cuda_core_source"
SOURCE = f"{_TEXTS}{STEM}.cu"

_DEFINE = re.compile(r"(?:--define-macro|-D)(=|\s*)(.*)", re.DOTALL)
_UNDEFINE = re.compile(r"(?:--undefine-macro|-U)(=|\s*)(.*)", re.DOTALL)
_TIME = re.compile(r"--?time(=|\s+|$)(.*)", re.DOTALL)
_TRACE = re.compile(r"--?fdevice-time-trace(=|\s+|$)(.*)", re.DOTALL)
_IN_FILES = (_DEFINE, _UNDEFINE, INCLUDE_PATH, SYSTEM_INCLUDE, PRE_INCLUDE, _TIME, _TRACE)
# nvcc reads <cuda_runtime.h>, and much of the C++ library with it, before the source. The macros that configure those
# must come first. Any other comes after them, since a name such as T or N would break them.
_CONFIGURES_HEADERS = re.compile(r"_|NDEBUG\b|CU|NV|CCCL|LIBCU|PSTL_")
# These steer only NVRTC, or ask for what nvcc always does.
_NOT_FOR_NVCC = re.compile(
    r"--?(no-cache|minimal|device-(int|float)128|builtin-|use-bundled-headers|no-source-include"
    r"|(create-|use-)?pch|instantiate-templates-in-pch)"
)
_PLAIN_FLAG = re.compile(r"[\w/.+=,: -]+", re.ASCII)
_ENTERS_FILE = re.compile(rb'\n# 1 "(/.*)" 1')


class Workspace:
    def __init__(self, job: Job, scan: Scan, folder: str) -> None:
        self.folder, self._job = folder, job
        self.flags = ["-Xcompiler=@preprocessor_flags", *self._plain_flags()]
        for name in job.headers:
            if os.path.isabs(name) or ".." in name.split("/"):
                raise ValueError(f"For nvcc the names in headers= must be relative and have no '..', unlike {name!r}.")
        sources = Sources(job, scan)
        for name, text in sources.headers.items():
            self._write(_TEXTS + name, text)
        early_macros, late_macros = self._macros()
        self._text = late_macros + sources.main
        words = [*early_macros, *self._folder_flags(sources.old_folders)]
        escaped = (re.sub(r"""[\s'"\\]""", r"\\\g<0>", word, flags=re.ASCII) for word in words)
        Path(folder, "preprocessor_flags").write_bytes(os.fsencode("\n".join(escaped)))

    def write_source(self, appendix: str) -> None:
        self._write(SOURCE, f"{self._text}\n\n{appendix}\n")

    def read(self, name: str) -> bytes:
        return Path(self.folder, name).read_bytes()

    def files_read(self) -> list[str]:
        """Return the headers outside this folder that a run with --keep has read."""
        texts = (path.read_bytes() for path in Path(self.folder).glob("*.ii"))
        paths = dict.fromkeys(path for text in texts for path in _ENTERS_FILE.findall(text))
        return [os.fsdecode(path.decode("unicode_escape").encode("latin-1")) for path in paths]

    def report_flags(self) -> list[str]:
        """The flags that ask for reports of the compile's times. Each names a link to the user's file."""
        flags = []
        for path in self._job.values(_TIME)[-1:]:
            os.symlink(absolute(path), f"{self.folder}/times")
            flags.append("--time=-" if path == "-" else "--time=times")
        for path in self._job.values(_TRACE)[-1:]:
            os.symlink(absolute(path.removesuffix(".json") + ".json"), f"{self.folder}/trace.json")
            flags.append("--fdevice-time-trace=trace")  # nvcc adds the suffix, and 13.0 even if it is there.
        return flags

    def with_real_names(self, log: str) -> str:
        return log.replace(SOURCE, self._job.name).replace(_TEXTS, "")

    def _write(self, name: str, text: str) -> None:
        (path := Path(self.folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source_text.encode_cpp(text))

    def _macros(self) -> tuple[list[str], str]:
        """Return the flags for the macros that come before CUDA's headers, and the text for the others."""
        flags, lines = list[str](), list[str]()
        for macro in self._job.values(_DEFINE):
            name, has_value, value = " ".join(macro.splitlines()).partition("=")
            bare, value = name.partition("(")[0], value if has_value else "1"
            if _CONFIGURES_HEADERS.match(name):
                flags += f"-U{bare}", f"-D{name}={value}"
            else:
                lines += f"#undef {bare}", f"#define {name} {value}"
        for name in self._job.values(_UNDEFINE):
            if _CONFIGURES_HEADERS.match(name):
                flags.append(f"-U{name}")
            else:
                lines.append(f"#undef {name}")
        # A line that ends in a backslash would run into the next.
        return flags, "".join(f"{line} /**/\n" for line in lines)

    def _folder_flags(self, quote_folders: list[str]) -> list[str]:
        folders = {
            "-iquote": [_TEXTS, *quote_folders],
            "-I": [_TEXTS, *map(absolute, self._job.values(INCLUDE_PATH))],
            "-isystem": list(map(absolute, search_path.system_folders(self._job))),
            "-idirafter": [std_headers.FOLDER],  # It comes last, so only <cuda_core/...> is found there.
        }
        return [word for flag, paths in folders.items() for path in paths for word in (flag, path)]

    def _plain_flags(self) -> list[str]:
        kept, is_value = [], False
        for flag in self._job.flags:
            found = None if is_value else next(filter(None, (pattern.match(flag) for pattern in _IN_FILES)), None)
            if not (is_value or found or _NOT_FOR_NVCC.match(flag)):
                if not _PLAIN_FLAG.fullmatch(flag):
                    raise ValueError(f"nvcc would pass the flag {flag!r} through a shell, so it must be plain text.")
                kept.append(flag)
            is_value = found is not None and not any(found.groups())
        return kept
