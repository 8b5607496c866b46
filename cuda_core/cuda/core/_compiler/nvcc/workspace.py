"""A private folder that holds a job as nvcc is to see it.

nvcc splits its arguments at commas, and passes them to its own programs through a shell. So none of the user's text is
put on its command line unless it is plain: macros and headers become files, and an awkward folder becomes a link.
"""

import os
import re
from pathlib import Path

from cuda.core._code import source_text
from cuda.core._compiler.backends.nvrtc_job import INCLUDE_PATH, PRE_INCLUDE, Job
from cuda.core._compiler.headers import std_headers

SOURCE = "source.cu"

_DEFINE = re.compile(r"(?:--define-macro|-D)(=|\s*)(.*)", re.DOTALL)
_UNDEFINE = re.compile(r"(?:--undefine-macro|-U)(=|\s*)(.*)", re.DOTALL)
_IN_FILES = (_DEFINE, _UNDEFINE, INCLUDE_PATH, PRE_INCLUDE)
# These steer only NVRTC, or ask for what nvcc always does.
_NOT_FOR_NVCC = re.compile(
    r"--?(no-cache|minimal|device-(int|float)128|builtin-|use-bundled-headers|no-source-include"
    r"|(create-|use-)?pch|instantiate-templates-in-pch)"
)
_PLAIN_PATH = re.compile(r"[\w/.+-]+", re.ASCII)
_PLAIN_FLAG = re.compile(r"[\w/.+=,: -]+", re.ASCII)


class Workspace:
    def __init__(self, job: Job, folder: str) -> None:
        self.folder, self._job = folder, job
        self._links: dict[str, str] = {}
        os.mkdir(f"{folder}/ours")
        os.symlink(f"{std_headers.FOLDER}/cuda_core", f"{folder}/ours/cuda_core")
        for name, text in job.headers.items():
            self._write_header(name, text)
        self.flags = ["-Igiven", *(f"-I{self._reach(path)}" for path in job.values(INCLUDE_PATH)), "-Iours"]
        if not any(flag.endswith("-no-source-include") for flag in job.flags):
            self.flags += [f"-Xcompiler=-iquote,{path}" for path in ("given", self._reach(os.path.dirname(job.name)))]
        self.flags += self._plain_flags()

    def write_source(self, appendix: str) -> None:
        job, lines = self._job, list[str]()
        for name, has_value, value in (macro.partition("=") for macro in job.values(_DEFINE)):
            lines += f"#undef {name.partition('(')[0]}", f"#define {name} {value if has_value else 1}"
        lines += [f"#undef {name}" for name in job.values(_UNDEFINE)]
        lines += [f'#include "{name}"' for name in job.values(PRE_INCLUDE)]
        name = re.sub(r'["\\]', r"\\\g<0>", job.name)
        # A line that holds a line break, or ends in a backslash, would run into the next.
        text = "".join(f"{' '.join(line.splitlines())} /**/\n" for line in [*lines, f'#line 1 "{name}"'])
        Path(self.folder, SOURCE).write_bytes(source_text.encode_cpp(f"{text}{job.source}\n\n{appendix}\n"))

    def read(self, name: str) -> bytes:
        return Path(self.folder, name).read_bytes()

    def with_real_paths(self, text: str) -> str:
        """Undo the links in a log or a path."""
        text = re.sub(r"(?<![\w/])ours/(?=cuda_core/)", lambda _: f"{std_headers.FOLDER}/", text)
        return re.sub(r"(?<![\w/])linked\d+(?=/)", lambda found: self._links.get(found[0], found[0]), text)

    def _reach(self, path: str) -> str:
        path = os.path.join(os.getcwd(), path)
        if _PLAIN_PATH.fullmatch(path):
            return path
        self._links[link := f"linked{len(self._links)}"] = path
        os.symlink(path, f"{self.folder}/{link}")
        return link

    def _write_header(self, name: str, text: str) -> None:
        if os.path.isabs(name) or ".." in name.split("/"):
            raise ValueError(f"For nvcc the names in headers= must be relative and have no '..', unlike {name!r}.")
        (path := Path(self.folder, "given", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source_text.encode_cpp(text))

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
