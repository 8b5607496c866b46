"""Give NVRTC copies in memory of the headers that it cannot read from disk, such as those with a byte-order mark.

NVRTC finds a header in memory by the exact name in an #include, before any file. If a name means the same file wherever
it is used, a header of that name can simply include the copy. Otherwise each #include of it is rewritten to name the
copy, and the file that holds the #include must then become a copy too.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from cuda.core._cache import dependencies
from cuda.core._code import source_text
from cuda.core._compiler.headers.includes import MAIN, PRE_INCLUDES, Scan

_DIRECTIVE = re.compile(r'#[ \t]*+include[ \t]*+(<[^<>\n]++>|"[^"\n]++")')
_ONCE = re.compile(r'^[ \t]*+(?:#[ \t]*+pragma[ \t]++once\b|_Pragma[ \t]*+\([ \t]*+"once")', re.MULTILINE)


class Copies:
    """`headers` is all that NVRTC is given in memory, and `rewrite_includes` adapts the source to it."""

    def __init__(self, scan: Scan) -> None:
        self.headers = dict(scan.given)
        self._names: dict[str, dict[str, str]] = defaultdict(dict)  # By includer, the new name for each #include.
        pending, copied = list(scan.unreadable), set()
        while pending:
            if (path := pending.pop()) in copied or path not in scan.first_route:
                continue
            copied.add(path)
            # Every path to this file gets a copy too, so that one include guard can stand for its `#pragma once`.
            pending += [route for route, first in scan.first_route.items() if first == scan.first_route[path]]
            for includer, name in scan.includers[path]:
                if len(scan.found[name[1:-1]]) == 1 and name[1:-1] not in scan.missed:
                    self.headers[name[1:-1]] = f"#include {_quoted(_name_of_copy(path))}\n"
                else:
                    self._names[includer][name] = _quoted(_name_of_copy(path))
                    pending.append(includer)
        for name, text in scan.given.items():
            self.headers[name] = self.rewrite_includes(text, name)
        guards = {first: f"__cuda_core_once_{number}" for number, first in enumerate(scan.first_route.values())}
        for path in sorted(copied):
            if found := dependencies.read(path):
                text = self.rewrite_includes(source_text.decode(found[1], path), path)
                self.headers[_name_of_copy(path)] = _guarded(text, path, guards[scan.first_route[path]])

    def rewrite_includes(self, text: str, includer: str = MAIN) -> str:
        names = self._names.get(includer)
        return _rename(lambda name: names.get(name, name), text) if names else text

    def pre_include(self, name: str) -> str:
        return self._names[PRE_INCLUDES].get(f'"{name}"', f'"{name}"')[1:-1]


def with_neighbours(headers: Mapping[str, str]) -> dict[str, str]:
    """Rewrite each #include of a neighbour, among the user's headers in memory, to its full name.

    NVRTC looks beside the including header only when that header is on disk.
    """

    def spell_out(text: str, folder: str) -> str:
        def full_name(name: str) -> str:
            neighbour = os.path.normpath(os.path.join(folder, name[1:-1]))
            return f'"{neighbour}"' if name[0] == '"' and neighbour in headers else name

        return _rename(full_name, text)

    return {name: spell_out(text, os.path.dirname(name)) for name, text in headers.items()}


def _name_of_copy(path: str) -> str:
    # The folder stays, since NVRTC looks there for the copy's neighbours.
    return f"{path}.cuda-core-copy"


def _quoted(name: str) -> str:
    return f"<{name}>" if '"' in name else f'"{name}"'


def _guarded(text: str, path: str, guard: str) -> str:
    """Keep the file's name and lines, and make `#pragma once` hold across the copies of one file."""
    name = path.removeprefix("./").replace("\\", "\\\\").replace('"', '\\"')
    if _ONCE.search(source_text.without_comments(text)):
        return f'#ifndef {guard}\n#define {guard}\n#line 1 "{name}"\n{text}\n\n#endif\n'
    return f'#line 1 "{name}"\n{text}'


def _rename(new_name: Callable[[str], str], text: str) -> str:
    return _DIRECTIVE.sub(lambda match: match[0].removesuffix(match[1]) + new_name(match[1]), text)
