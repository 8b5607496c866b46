"""Choose the part of a source that is safe to precompile.

NVRTC does not restore all of its state from a precompiled header: it loses a final `#pragma pack(pop)`, for one. So
that part holds nothing but the toolkit's headers, and the macros that configure them.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from cuda.core._cache import default_cache, dependencies
from cuda.core._code import source_text
from cuda.core._compiler.headers.includes import Scan

_DIRECTIVE = re.compile(r"\s*+#[ \t]*+(\w*+)(?:\\\n|.)*+\n")
_PLAIN_DIRECTIVES = {"include", "define", "undef", "if", "ifdef", "ifndef", "elif", "else", "endif", "error"}
_HIDDEN_STATE = re.compile("_Pragma|__pragma|__COUNTER__")
_ONCE = re.compile(r"^[ \t]*+#[ \t]*+pragma[ \t]++once\b", re.MULTILINE)
_LOCATION = re.compile(r"^(\S.*?)\((\d+)\): ", re.MULTILINE)


class Environment(NamedTuple):
    """All that a source's headers depend on, besides the source."""

    name: str
    flags: Sequence[str]
    scan: Scan


class Prefix(NamedTuple):
    """The leading directives of a source. Prefixes with equal keys leave the compiler in the same state."""

    end: int
    lines: int
    key: bytes
    source_name: str
    header_names: set[str]

    def is_mentioned_in(self, log: str) -> bool:
        """Whether a diagnostic may come from this part, and so would go unreported once it is precompiled."""
        return any(
            int(line) <= self.lines if file == self.source_name else os.path.basename(file) in self.header_names
            for file, line in _LOCATION.findall(log)
        )


def find(environment: Environment, source: str) -> Prefix | None:
    """Return the longest safe part that ends with an unconditional #include, if it reaches the toolkit at all."""
    code, scan = source_text.without_comments(source), environment.scan
    reached = scan.reached_by("")
    # The user may name an installation of CUDA in `include_path`, which need not be the compiler's own.
    installations = tuple(os.path.join(folder, "") for folder in scan.user_dirs if _is_installation(folder))

    def belongs_to_cuda(path: str) -> bool:
        return path not in scan.given and (scan.is_toolkit(path) or path.startswith(installations))

    def are_safe(paths: set[str]) -> bool:
        return all(
            path not in scan.unreadable and (belongs_to_cuda(path) or _only_sets_macros(scan, path)) for path in paths
        )

    if _HIDDEN_STATE.search(" ".join(environment.flags)) or not are_safe(reached):
        return None
    position = end = depth = 0
    directives: list[tuple[int | str, ...]] = []
    while (directive := _DIRECTIVE.match(code, position)) and _is_plain(directive):
        depth += directive[1].startswith("if") - (directive[1] == "endif")
        # A warning can cite the file and line of a macro, so the key holds the place of every directive but #include.
        place = () if directive[1] == "include" else (environment.name, source.count("\n", 0, directive.end()))
        directives.append((directive[0].strip(), *place))
        position = directive.end()
        if depth == 0 and directive[1] == "include":
            more = scan.reached_by(code[end:position], skip=reached)
            if not are_safe(more):
                break
            end, kept, reached = position, list(directives), reached | more
    if not end or not any(map(belongs_to_cuda, reached)):
        return None
    digests = {path: digest for path, _, digest in scan.dependencies(toolkit=False)}
    headers = {path: (scan.given.get(path), digests.get(scan.first_route.get(path, ""))) for path in reached}
    routes = {path: scan.first_route.get(path) for path in reached}
    key = default_cache.make_key(
        environment.flags, kept, headers, routes, os.path.dirname(environment.name), os.getcwd()
    )
    return Prefix(end, source.count("\n", 0, end), key, environment.name, set(map(os.path.basename, reached)))


def _is_installation(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder.rstrip("/").removesuffix("/cccl"), "cuda_runtime_api.h"))


def _only_sets_macros(scan: Scan, path: str) -> bool:
    # One name can stand for both a header in memory and a file.
    text = scan.given.get(path, "")
    if path in scan.first_route:
        if not (found := dependencies.read(path)):
            return False
        text += "\n" + found[1].decode("latin-1")
    code, position = _ONCE.sub("", source_text.without_comments(text.replace("\r\n", "\n"))) + "\n", 0
    while (directive := _DIRECTIVE.match(code, position)) and _is_plain(directive):
        position = directive.end()
    return not code[position:].strip()


def _is_plain(directive: re.Match[str]) -> bool:
    return directive[1] in _PLAIN_DIRECTIVES and not _HIDDEN_STATE.search(directive[0].replace("\\\n", ""))
