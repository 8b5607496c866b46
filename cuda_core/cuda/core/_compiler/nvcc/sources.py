"""The texts that nvcc reads from the private folder, changed so that each #include finds what it does with NVRTC.

They are the source, the user's headers in memory, and copies of the files that nvcc would misread: those in UTF-16 or
UTF-32, and those with a neighbour that `headers=` must hide. A file that includes a copy must become a copy too.
"""

import os
import re
from collections import defaultdict

from cuda.core._cache import dependencies
from cuda.core._code import source_text
from cuda.core._compiler.backends.nvrtc_job import PRE_INCLUDE, RECORDS_FOLDER, Job
from cuda.core._compiler.headers.includes import MAIN, PRE_INCLUDES, Scan
from cuda.core._compiler.nvcc.search_path import absolute

_GAP = r"(?:[ \t]|\\\n|/\*.*?\*/)*+"
# Comments and literals are matched in order to pass over them. This also finds the operand of __has_include.
_INCLUDE = re.compile(
    source_text.COMMENT_OR_LITERAL.pattern
    + rf'|(?P<start>(?:(?:#|%:){_GAP}include|\b__has_include{_GAP}\(){_GAP})(?P<name><[^<>\n]++>|"[^"\n]++")',
    re.DOTALL,
)


class Sources:
    """`main` is the source after its pre-includes, and `headers` holds the other texts by their file names."""

    def __init__(self, job: Job, scan: Scan) -> None:
        self._job, self._scan = job, scan
        self._looks_beside = not any(flag.endswith("-no-source-include") for flag in job.flags)
        self._new_names: dict[str, dict[str, str]] = defaultdict(dict)  # By includer, for each #include of a copy.
        copies = self._choose_copies()
        self.headers = {name: self._moved(text, name, name) for name, text in job.headers.items()}
        for path, name in copies.items():
            if found := dependencies.read(path):
                self.headers[name] = self._moved(source_text.decode(found[1], path), path, path)
        pre_includes = "".join(f'#include "{name}"\n' for name in job.values(PRE_INCLUDE))
        self.main = self._redirected(pre_includes, PRE_INCLUDES, "") + self._moved(job.source, MAIN, job.name)
        # An #include that names its header by a macro cannot be redirected, so it must search these folders.
        is_needed = self._looks_beside and not scan.is_trackable
        self.old_folders = [absolute(os.path.dirname(path)) for path in (job.name, *copies) if is_needed]

    def _choose_copies(self) -> dict[str, str]:
        """Return the name of the copy of each file that needs one."""
        scan, copies = self._scan, dict[str, str]()
        pending = [path for path in scan.first_route if not scan.is_toolkit(path) and self._is_misread(path)]
        while pending:
            if (first := scan.first_route.get(pending.pop())) is None or first in copies:
                continue
            copies[first] = f"cuda_core_copy_{len(copies)}"
            # Every path to the file leads to the one copy, so that its `#pragma once` holds.
            for path in (path for path, same in scan.first_route.items() if same == first):
                for includer, name in scan.includers[path]:
                    self._new_names[scan.first_route.get(includer, includer)][name] = f'"{copies[first]}"'
                    pending.append(includer)
        return copies

    def _is_misread(self, path: str) -> bool:
        if any(os.path.isfile(os.path.join(os.path.dirname(path), name)) for name in self._job.headers):
            return True
        return path in self._scan.unreadable and (found := dependencies.read(path)) is not None and b"\0" in found[1]

    def _moved(self, text: str, includer: str, path: str) -> str:
        """Make a text keep its name and its neighbours."""
        # The compiler would complete a relative name with the private folder.
        name = absolute(path) if self._job.has(RECORDS_FOLDER) else path
        name = re.sub(r'["\\]', r"\\\g<0>", " ".join(name.splitlines()))
        return f'#line 1 "{name}"\n{self._redirected(text, includer, os.path.dirname(path))}'

    def _redirected(self, text: str, includer: str, folder: str) -> str:
        looks_beside = self._looks_beside or includer == PRE_INCLUDES

        def new_name(name: str) -> str:
            if name in self._new_names[includer]:
                return self._new_names[includer][name]
            path = os.path.join(folder, name[1:-1])
            is_given = name[1:-1] in self._job.headers
            is_given |= includer in self._job.headers and os.path.normpath(path) in self._job.headers
            is_neighbour = looks_beside and name[0] == '"' and not is_given and os.path.isfile(path)
            return _header_name(absolute(path)) if is_neighbour else name

        return _INCLUDE.sub(lambda found: found["start"] + new_name(found["name"]) if found["name"] else found[0], text)


def _header_name(path: str) -> str:
    if "\n" in path or {'"', ">"} <= set(path):
        raise ValueError(f"No #include can name {path!r}, as nvcc needs. Rename its folder.")
    return f"<{path}>" if '"' in path else f'"{path}"'
