"""Work out which files a compile can read. NVRTC does not tell, so this follows its search.

Conditionals are ignored: the result covers every header really included, and some more.
"""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from cuda.core._cache import dependencies
from cuda.core._cache.dependencies import Dependency
from cuda.core._code import source_text

MAX_LOOKUPS = 100_000
MAX_NAME = 512
_MOST_PARSED = 20_000
# These stand for the two includers that are not headers. No real path can equal them, because of the NUL.
MAIN, PRE_INCLUDES = "\0main", "\0pre-includes"

_NAME = rf'(?:<[^<>\n]{{1,{MAX_NAME}}}+>|"[^"\n]{{1,{MAX_NAME}}}+")'
# The name is matched by a look-ahead. Otherwise a quote in a comment could swallow a real directive after it.
_INCLUDE = re.compile(rf"include(_next)?[ \t]*+(?:\([ \t]*+)?(?=({_NAME}))")
# A source cannot be cached if it names a header by a macro, reads the clock, uses trigraphs (which can hide a
# directive), or uses the main file's name (which a precompiled header would freeze).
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
# Each of those patterns needs one of these in the text. The last could split any of the others.
_TELLTALES = ("include", "__TIME", "__DATE__", "__BASE_FILE__", "??", "\\\n")
# In a user's copy of CCCL these macros only name more of CCCL.
_CCCL_PATH = re.compile("/(?:thrust|cub|cuda)/")
_CCCL_MACRO = re.compile(r"include[ \t(]+(?:_*THRUST_|_X\b)")
_COMMENT_IN_DIRECTIVE = re.compile(r"\*/[ \t]*(?:include|\()")

_Include = tuple[str, str]  # "_next" or "", and the name in its quotes or brackets.


class _Header(NamedTuple):
    dependency: Dependency
    includes: list[_Include]
    is_trackable: bool
    is_readable: bool  # Whether NVRTC can read the file as it is.


_parsed: dict[str, _Header] = {}  # The headers that earlier scans read, by path.


class Scan:
    """The headers reachable from a source, each by the path that the compiler would open."""

    def __init__(self, headers: Mapping[str, str], user_dirs: Sequence[str], toolkit_dirs: Sequence[str]) -> None:
        self.given = headers  # The user's headers in memory, by name.
        self.is_trackable = True  # Whether the dependencies are sure to cover all that the result depends on.
        self.found: dict[str, set[str]] = {}  # The paths that each name led to.
        self.missed: set[str] = set()  # The names that led nowhere from some file.
        self.includers: dict[str, list[tuple[str, str]]] = defaultdict(list)  # By path, who includes it and as what.
        self.first_route: dict[str, str] = {}  # By path, the first path that led to the same file.
        self.unreadable: list[str] = []  # The files that NVRTC cannot read as they are.
        self.user_dirs, self._toolkit_dirs = user_dirs, toolkit_dirs
        self._toolkit_prefixes = tuple(f"{folder}/" for folder in toolkit_dirs)
        self._dependencies: dict[str, Dependency] = {}
        self._files: dict[str, _Header | None] = {}  # What each path that was tried held.
        self._folders: dict[str, bool] = {}  # Whether each folder that was tried exists.
        self._first_folders: dict[str, str] = {}  # Like `first_route`, for folders.
        self._inodes: dict[tuple[int, int, bool], str] = {}
        self._resolved: dict[tuple[str, str | None, str], list[str]] = {}
        self._included: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._pending: list[tuple[str, str, list[_Include]]] = []  # An includer, its folder and its includes.

    def follow(self, name: str, source: str, pre_includes: Iterable[str], *, beside_includer: bool) -> None:
        """Find all that the source and the pre-includes reach. `beside_includer` is off under --no-source-include."""
        self._add_text(MAIN, os.path.dirname(name), source)
        self._pending.append((PRE_INCLUDES, "", [("", f'"{header}"') for header in pre_includes]))
        while self._pending:
            includer, folder, includes = self._pending.pop()
            looks_beside = beside_includer or includer == PRE_INCLUDES
            for is_next, quoted in includes:
                request = is_next, folder if quoted[0] == '"' and looks_beside else None, quoted[1:-1]
                if request not in self._resolved:
                    self._resolved[request] = self._resolve(*request)
                for path in self._resolved[request]:
                    self.includers[path].append((includer, quoted))
                    self._included[includer].append((quoted, path))

    def dependencies(self, *, toolkit: bool) -> list[Dependency]:
        """Return the records of the toolkit's paths, or of all the others."""
        return [item for path, item in self._dependencies.items() if self.is_toolkit(path) == toolkit]

    def is_toolkit(self, path: str) -> bool:
        return path.startswith(self._toolkit_prefixes)

    def reached_by(self, text: str, skip: Container[str] = ()) -> set[str]:
        """Return the headers that the pre-includes and a part of the main source reach, other than through `skip`."""
        names = {quoted for _, quoted in _parse(text)[0]}
        pending = [path for quoted, path in self._included[MAIN] if quoted in names]
        pending += [path for _, path in self._included[PRE_INCLUDES]]
        reached: set[str] = set()
        while pending:
            if (path := pending.pop()) not in reached and path not in skip:
                reached.add(path)
                pending += [included for _, included in self._included[path]]
        return reached

    def _add_text(self, includer: str, folder: str, text: str) -> None:
        includes, is_trackable = _parse(text)
        self.is_trackable &= is_trackable
        self._pending.append((includer, folder, includes))

    def _resolve(self, is_next: str, beside: str | None, spelling: str) -> list[str]:
        """Return the path that an #include leads to, or every candidate for an #include_next."""
        paths = []
        if spelling in self.given:
            paths.append(spelling)
            if spelling not in self.found:
                self._add_text(spelling, os.path.dirname(spelling), self.given[spelling])
        else:
            for folder in [""] if os.path.isabs(spelling) else [beside, *self.user_dirs, *self._toolkit_dirs]:
                if folder is not None and self._visit(path := os.path.join(folder or ".", spelling)):
                    paths.append(path)
                    if not is_next:
                        break
        if paths:
            self.found.setdefault(spelling, set()).update(paths)
        else:
            self.missed.add(spelling)
        return paths

    def _visit(self, path: str) -> bool:
        """Say whether there is a header at `path`. On the first visit, record it and queue its own includes."""
        if path not in self._files:
            if len(self._files) >= MAX_LOOKUPS or path.count("/") > MAX_NAME // 2:
                self.is_trackable = False
                return False
            folder = os.path.dirname(path)
            header = self._files[path] = self._read(path) if self._has_folder(folder) else None
            if header:
                self._dependencies[path] = header.dependency
                self.first_route[path] = path if self.is_toolkit(path) else self._first_route(path)
                self.is_trackable &= header.is_trackable
                self.unreadable += [] if header.is_readable else [path]
                # One spelling for each folder ends cycles such as a header that includes "../here/itself.h".
                if folder not in self._first_folders:
                    self._first_folders[folder] = self._first_route(folder)
                self._pending.append((path, self._first_folders[folder], header.includes))
        return self._files[path] is not None

    def _first_route(self, path: str) -> str:
        """Return the first path that led to the same file or folder, and record that both must go on doing so."""
        try:
            status = os.stat(path)
        except OSError:
            self.is_trackable = False
            return path
        # The toolkit's files are checked only once in a process, so a user's path is never recorded as the same as one.
        first = self._inodes.setdefault((status.st_dev, status.st_ino, self.is_toolkit(f"{path}/")), path)
        if first != path:
            self._dependencies[path] = (path, (), dependencies.SAME_AS + first)
        return first

    def _has_folder(self, folder: str) -> bool:
        """Say whether a folder exists. Only the outermost missing one is recorded, as that covers all below it."""
        if folder not in self._folders:
            parent = os.path.dirname(folder)
            reachable = parent in ("", folder) or self._has_folder(parent)
            self._folders[folder] = reachable and os.path.isdir(folder)
            if reachable and not self._folders[folder]:
                # With the final slash, a file of this name counts as nothing too.
                self._dependencies[f"{folder}/"] = (f"{folder}/", (), None)
        return self._folders[folder]

    def _read(self, path: str) -> _Header | None:
        is_toolkit, header = self.is_toolkit(path), _parsed.get(path)
        unchanged = dependencies.toolkit_unchanged if is_toolkit else dependencies.unchanged
        if header and unchanged([header.dependency]):
            return header
        if header := _read_header(path, is_toolkit=is_toolkit):
            if len(_parsed) >= _MOST_PARSED:
                _parsed.clear()
            _parsed[path] = header
        elif not os.path.exists(path):
            self._dependencies[path] = (path, (), None)
        elif os.path.isdir(path):
            self._dependencies.setdefault(path, (path, (), dependencies.FOLDER))
        else:  # It is a pipe, or a file that is unreadable or too large.
            self.is_trackable = False
        return header


def stands_alone(text: str) -> bool:
    """A quick test that a text includes nothing and can be tracked, so that a `Scan` of it would find nothing."""
    return not any(map(text.__contains__, _TELLTALES))


def _read_header(path: str, *, is_toolkit: bool) -> _Header | None:
    if not (found := dependencies.read(path)):
        return None
    dependency, data = found
    if is_toolkit:
        return _Header(dependency, _INCLUDE.findall(data.decode("latin-1")), True, True)
    try:
        text = source_text.decode(data, path)
    except ValueError:  # It may sit behind a false #if. Otherwise the compiler reports it.
        return _Header(dependency, [], False, True)
    is_readable = data.replace(b"\r\n", b"\n") == source_text.encode(text)
    return _Header(dependency, *_parse(_CCCL_MACRO.sub("", text) if _CCCL_PATH.search(path) else text), is_readable)


def _parse(text: str) -> tuple[list[_Include], bool]:
    """Return the includes in a text, and whether it can be tracked."""
    code = text.replace("\\\n", "").replace("\f", " ").replace("\v", " ")
    includes = _INCLUDE.findall(code)
    # Removing comments is slow, and only needed where one could hide a directive or pass for one.
    if not any(pattern.search(code) for pattern in (*_UNTRACKABLE, _COMMENT_IN_DIRECTIVE)):
        return includes, True
    code = source_text.without_comments(code)
    return includes + _INCLUDE.findall(code), not any(pattern.search(code) for pattern in _UNTRACKABLE)
