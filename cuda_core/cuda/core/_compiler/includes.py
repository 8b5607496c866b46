"""Work out which files a compile can read. NVRTC does not tell, so this follows its search.

Conditionals are ignored: the result covers every header really included, and some more.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from cuda.core._compiler import dependencies, source_text
from cuda.core._compiler.dependencies import Dependency
from cuda.core._compiler.std_headers import STD_HEADERS

MAX_LOOKUPS = 100_000
MAX_NAME = 512
_MOST_PARSED = 20_000

_NAME = rf'(?:<[^<>\n]{{1,{MAX_NAME}}}+>|"[^"\n]{{1,{MAX_NAME}}}+")'
# The name is not consumed: what looks like one in a comment could swallow a directive.
_INCLUDE = re.compile(rf"include(_next)?[ \t]*+(?:\([ \t]*+)?(?=({_NAME}))")
_QUOTED_INCLUDE = re.compile(r'(#[ \t]*include[ \t]*")([^"\n]+)"')
# Clocks, the main file's name (a precompiled header would freeze it), trigraphs, and headers named by a macro.
# These are separate patterns because a search for one that starts with plain text is many times faster.
_COMPUTED = rf"[ \t]*+(?!{_NAME})"
_UNTRACKABLE = [
    re.compile(pattern)
    for pattern in (
        *(rf"{mark}[ \t]*include(?:_next)?\b{_COMPUTED}" for mark in ("#", "%:")),
        rf"has_include(?:_next)?[ \t]*\({_COMPUTED}",
        *("__TIME(?:STAMP)?__", "__DATE__", "__BASE_FILE__", r"\?\?[=/]"),
    )
]
# In a user's copy of CCCL these macros only name more of CCCL.
_CCCL_PATH = re.compile("/(?:thrust|cub|cuda)/")
_CCCL_MACRO = re.compile(r"include[ \t(]+(?:_*THRUST_|_X\b)")
_COMMENT_IN_DIRECTIVE = re.compile(r"\*/[ \t]*(?:include|\()")

_Include = tuple[str, str]  # "_next" or "", and the name in its quotes or brackets.


class _Header(NamedTuple):
    dependency: Dependency
    includes: list[_Include]
    is_trackable: bool
    repaired: str | None  # The text, if NVRTC cannot read the file as it is.


_parsed: dict[str, _Header] = {}


class Scan:
    """The headers reachable from a source: `in_memory` goes to NVRTC, and the dependencies to the cache."""

    def __init__(self, headers: Mapping[str, str], user_dirs: Sequence[str], toolkit_dirs: Sequence[str]) -> None:
        self.in_memory = {name: _relocate(text, name, headers.__contains__) for name, text in headers.items()}
        self.found: dict[str, set[str]] = {}  # The paths that each name led to.
        self.is_trackable = True
        self._given = set(headers)
        self._user_dirs, self._toolkit_dirs = user_dirs, toolkit_dirs
        self._toolkit_prefixes = tuple(f"{folder}/" for folder in toolkit_dirs)
        self._dependencies: dict[str, Dependency] = {}
        self._files: dict[str, _Header | None] = {}
        self._folders: dict[str, bool] = {}
        self._seen: set[tuple[str, str, str]] = set()
        self._pending: list[tuple[str, list[_Include]]] = []

    def follow(self, name: str, source: str, pre_includes: Iterable[str], *, beside_includer: bool) -> None:
        self._add_text(name, source)
        self._pending.append(("", [("", f'"{header}"') for header in pre_includes]))
        self._drain(beside_includer)
        if not self.is_trackable:
            self._pending.append(("", [("", f"<{header}>") for header in STD_HEADERS]))
            self._drain(beside_includer)
        # A header in memory hides every file of its name, so it may stand in only where all agree.
        for spelling, paths in self.found.items():
            if len(paths) == 1:
                header = self._files.get(path := paths.pop())
                if text := (header.repaired if header else STD_HEADERS[path]):
                    self.in_memory[spelling] = text

    def dependencies(self, *, toolkit: bool) -> list[Dependency]:
        return [item for path, item in self._dependencies.items() if path.startswith(self._toolkit_prefixes) == toolkit]

    def _add_text(self, name: str, text: str) -> None:
        includes, is_trackable = _parse(text)
        self.is_trackable &= is_trackable
        self._pending.append((name, includes))

    def _drain(self, beside_includer: bool) -> None:
        while self._pending:
            includer, includes = self._pending.pop()
            for is_next, name in includes:
                first = [os.path.dirname(includer)] if name[0] == '"' and (beside_includer or not includer) else []
                if (request := (is_next, f"{first}", name[1:-1])) not in self._seen:
                    self._seen.add(request)
                    self._resolve(name[1:-1], first, find_all=bool(is_next))

    def _resolve(self, spelling: str, first: list[str], *, find_all: bool) -> None:
        if spelling in self._given:
            self._add_text(spelling, self.in_memory[spelling])
            return
        for folder in [""] if os.path.isabs(spelling) else [*first, *self._user_dirs, None, *self._toolkit_dirs]:
            if folder is None:
                if spelling not in STD_HEADERS:
                    continue
                path = spelling
                self._add_text(spelling, STD_HEADERS[spelling])
            elif not self._visit(path := os.path.join(folder or ".", spelling)):
                continue
            self.found.setdefault(spelling, set()).add(path)
            if not find_all:
                return

    def _visit(self, path: str) -> bool:
        if path not in self._files:
            if len(self._files) >= MAX_LOOKUPS or path.count("/") > MAX_NAME // 2:
                self.is_trackable = False
                return False
            header = self._files[path] = self._read(path) if self._has_folder(os.path.dirname(path)) else None
            if header:
                self._dependencies[path] = header.dependency
                self.is_trackable &= header.is_trackable
                # Resolving ".." ends cycles such as a header that includes "../here/itself.h".
                folder, name = os.path.split(path)
                plain = os.path.realpath(folder) if "/." in path else folder
                self._pending.append((os.path.join(plain, name), header.includes))
        return self._files[path] is not None

    def _has_folder(self, folder: str) -> bool:
        """Record only the outermost missing folder, which stands for every header below it."""
        if folder not in self._folders:
            parent = os.path.dirname(folder)
            reachable = parent in ("", folder) or self._has_folder(parent)
            self._folders[folder] = reachable and os.path.isdir(folder)
            if reachable and not os.path.exists(folder):
                self._dependencies[folder] = (folder, (), None)
        return self._folders[folder]

    def _read(self, path: str) -> _Header | None:
        is_toolkit, header = path.startswith(self._toolkit_prefixes), _parsed.get(path)
        unchanged = dependencies.toolkit_unchanged if is_toolkit else dependencies.unchanged
        if header and unchanged([header.dependency]):
            return header
        header = _read_header(path, is_toolkit=is_toolkit)
        if header and not header.repaired:
            if len(_parsed) >= _MOST_PARSED:
                _parsed.clear()
            _parsed[path] = header
        elif header is None and not os.path.exists(path):
            self._dependencies[path] = (path, (), None)
        elif header is None and not os.path.isdir(path):  # A pipe, or a file that is unreadable or too large.
            self.is_trackable = False
        return header


def _read_header(path: str, *, is_toolkit: bool) -> _Header | None:
    if not (found := dependencies.read(path)):
        return None
    dependency, data = found
    if is_toolkit:
        return _Header(dependency, _INCLUDE.findall(data.decode("latin-1")), True, None)
    try:
        text = source_text.decode(data, path)
    except ValueError:  # It may sit behind a false #if. Otherwise the compiler reports it.
        return _Header(dependency, [], False, None)
    repaired = None
    if data.replace(b"\r\n", b"\n") != source_text.encode(text):
        text = repaired = _relocate(text, os.path.abspath(path), os.path.isfile)
    return _Header(dependency, *_parse(_CCCL_MACRO.sub("", text) if _CCCL_PATH.search(path) else text), repaired)


def _parse(text: str) -> tuple[list[_Include], bool]:
    code = text.replace("\\\n", "").replace("\f", " ").replace("\v", " ")
    includes = _INCLUDE.findall(code)
    # Removing comments is slow, and only needed where one could hide a directive or pass for one.
    if not any(pattern.search(code) for pattern in (*_UNTRACKABLE, _COMMENT_IN_DIRECTIVE)):
        return includes, True
    code = source_text.without_comments(code)
    return includes + _INCLUDE.findall(code), not any(pattern.search(code) for pattern in _UNTRACKABLE)


def _relocate(text: str, path: str, exists: Callable[[str], bool]) -> str:
    """Spell out the neighbours that a header includes: NVRTC does not look beside a header in memory."""

    def spell_out(match: re.Match[str]) -> str:
        neighbour = os.path.normpath(os.path.join(os.path.dirname(path), match[2]))
        return f'{match[1]}{neighbour}"' if exists(neighbour) else match[0]

    return _QUOTED_INCLUDE.sub(spell_out, text)
