"""Work out which files a compile can read. NVRTC does not tell, so this follows its search.

Conditionals are ignored: the result covers every header really included, and some more.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from cuda.core._compiler import source_text
from cuda.core._compiler.std_headers import STD_HEADERS

_INCLUDE = re.compile(r'include(_next)?[ \t]*(?:\([ \t]*)?([<"])([^<>"\n]{1,4096})[>"]')
_QUOTED_INCLUDE = re.compile(r'(#[ \t]*include[ \t]*")([^"\n]+)"')
# Clocks, the main file's name (a precompiled header would freeze it), and headers named by a macro.
# CCCL's macros are let through, as they only name more of CCCL.
# These are separate patterns because a search for one that starts with plain text is many times faster.
_COMPUTED = r'[ \t]*+(?![<"]|_*THRUST_|_X\b)'
_UNTRACKABLE = [
    re.compile(pattern)
    for pattern in (
        *(rf"{mark}[ \t]*include(?:_next)?\b{_COMPUTED}" for mark in ("#", "%:")),
        rf"has_include(?:_next)?[ \t]*\({_COMPUTED}",
        *("__TIME(?:STAMP)?__", "__DATE__", "__BASE_FILE__"),
    )
]
_COMMENT_IN_DIRECTIVE = re.compile(r"\*/[ \t]*(?:include|\()")
# A file this fresh can change again without its timestamps moving.
_SETTLED_NS = 2_000_000_000
_MOST_PARSED = 20_000

# A path, its size, times and inode (empty if they prove nothing), and its digest (None if nothing may be there).
Dependency = tuple[str, Sequence[int], str | None]


class _Header(NamedTuple):
    dependency: Dependency
    includes: list[tuple[str, str, str]]
    is_trackable: bool
    repaired: str | None  # The text, if NVRTC cannot read the file as it is.


_parsed: dict[str, _Header] = {}
_verified: set[tuple[str, str | None]] = set()


class Scan:
    """The headers reachable from a source: `in_memory` goes to NVRTC, and the dependencies to the cache."""

    def __init__(self, headers: Mapping[str, str], user_dirs: Sequence[str], toolkit_dirs: Sequence[str]) -> None:
        self.in_memory = {name: _relocate(text, name, headers.__contains__) for name, text in headers.items()}
        self.is_trackable = True
        self._given = set(headers)
        self._user_dirs, self._toolkit_dirs = user_dirs, toolkit_dirs
        self._toolkit_prefixes = tuple(f"{folder}/" for folder in toolkit_dirs)
        self._dependencies: dict[str, Dependency] = {}
        self._files: dict[str, _Header | None] = {}
        self._folders: dict[str, bool] = {}
        self._found: dict[str, set[str]] = {}
        self._seen: set[tuple[str, str, str]] = set()
        self._pending: list[tuple[str, list[tuple[str, str, str]]]] = []

    def follow(self, name: str, source: str, pre_includes: Iterable[str], *, beside_includer: bool) -> None:
        self._add_text(name, source)
        self._pending.append(("", [("", '"', header) for header in pre_includes]))
        self._drain(beside_includer)
        if not self.is_trackable:
            self._pending.append(("", [("", "<", header) for header in STD_HEADERS]))
            self._drain(beside_includer)
        # A header in memory hides every file of its name, so it may stand in only where all agree.
        for spelling, paths in self._found.items():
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
            for is_next, quote, spelling in includes:
                first = [os.path.dirname(includer)] if quote == '"' and (beside_includer or not includer) else []
                request = (is_next, f"{first}", spelling)
                if request not in self._seen:
                    self._seen.add(request)
                    self._resolve(spelling, first, find_all=bool(is_next))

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
            self._found.setdefault(spelling, set()).add(path)
            if not find_all:
                return

    def _visit(self, path: str) -> bool:
        if path not in self._files:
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
        if header and (toolkit_unchanged if is_toolkit else unchanged)([header.dependency]):
            return header
        header = _read_header(path, is_toolkit=is_toolkit)
        if header and not header.repaired:
            if len(_parsed) >= _MOST_PARSED:
                _parsed.clear()
            _parsed[path] = header
        elif header is None and not os.path.exists(path):
            self._dependencies[path] = (path, (), None)
        return header


def unchanged(dependencies: Iterable[Dependency]) -> bool:
    return all(_is_unchanged(*dependency) for dependency in dependencies)


def toolkit_unchanged(dependencies: Iterable[Dependency]) -> bool:
    """Like `unchanged`, but look at each of the toolkit's many headers once in a process."""
    new = [dependency for dependency in dependencies if (dependency[0], dependency[2]) not in _verified]
    if not unchanged(new):
        return False
    _verified.update((path, digest) for path, _, digest in new)
    return True


def _is_unchanged(path: str, stamp: Sequence[int], digest: str | None) -> bool:
    if digest is None:
        return not os.access(path, os.F_OK)
    try:
        if list(stamp) == _stamp(os.stat(path)):
            return True
        with open(path, "rb") as file:
            return _digest(file.read()) == digest
    except OSError:
        return False


def _read_header(path: str, *, is_toolkit: bool) -> _Header | None:
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
            data = file.read()
    except OSError:
        return None
    dependency = (path, _stamp(status) if settled else [], _digest(data))
    if is_toolkit:
        return _Header(dependency, _INCLUDE.findall(data.decode("latin-1")), True, None)
    try:
        text = source_text.decode(data, path)
    except ValueError:  # It may sit behind a false #if. Otherwise the compiler reports it.
        return _Header(dependency, [], False, None)
    repaired = None
    if data.replace(b"\r\n", b"\n") != source_text.encode(text):
        text = repaired = _relocate(text, os.path.abspath(path), os.path.isfile)
    return _Header(dependency, *_parse(text), repaired)


def _parse(text: str) -> tuple[list[tuple[str, str, str]], bool]:
    code = text.replace("\\\n", "")
    # Removing comments is slow, and only needed where one could hide a directive or pass for one.
    if not any(pattern.search(code) for pattern in (*_UNTRACKABLE, _COMMENT_IN_DIRECTIVE)):
        return _INCLUDE.findall(code), True
    code = source_text.without_comments(code)
    return _INCLUDE.findall(code), not any(pattern.search(code) for pattern in _UNTRACKABLE)


def _relocate(text: str, path: str, exists: Callable[[str], bool]) -> str:
    """Spell out the neighbours that a header includes: NVRTC does not look beside a header in memory."""

    def spell_out(match: re.Match[str]) -> str:
        neighbour = os.path.normpath(os.path.join(os.path.dirname(path), match[2]))
        return f'{match[1]}{neighbour}"' if exists(neighbour) else match[0]

    return _QUOTED_INCLUDE.sub(spell_out, text)


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
