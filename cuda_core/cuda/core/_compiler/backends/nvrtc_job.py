"""One request to NVRTC. It is all that a hit in the cache needs, so it imports nothing that runs the compiler."""

import re
from typing import NamedTuple

# Flags are matched rather than options, because extra_flags can hold any of them.
MAKES_PCH = re.compile(r"--?(pch|create-pch)(=|$)")
USES_FILES = re.compile(r"--?(time|fdevice-time-trace|pch|create-pch|use-pch)(=| |$)")
UNCACHEABLE = re.compile(rf"{USES_FILES.pattern}|--?no-cache$")
# With these flags the code records the working folder.
RECORDS_FOLDER = re.compile(r"-G$|-lineinfo$|--device-debug$|--generate-line-info$")
DIALECT = re.compile(r"--?std(=|$)")
OLD_DIALECT = re.compile(r"(--?std=)?c\+\+(03|11)$")
INCLUDE_PATH = re.compile(r"(?:--include-path|-I)(=|\s*)(.*)", re.DOTALL)
PRE_INCLUDE = re.compile(r"(?:--pre-include|-include)(=|\s*)(.*)", re.DOTALL)
BUNDLED_HEADERS = re.compile(r"--use-bundled-headers(=)(.*)", re.DOTALL)


class Job(NamedTuple):
    name: str
    source: str
    flags: list[str]
    headers: dict[str, str]  # The user's headers in memory, by name.

    def values(self, pattern: re.Pattern[str]) -> list[str]:
        """Return the values of a flag, whether joined to it or following it."""
        pairs = zip(self.flags, [*self.flags[1:], ""], strict=False)
        return [found[2] if any(found.groups()) else after for flag, after in pairs if (found := pattern.match(flag))]

    def has(self, pattern: re.Pattern[str]) -> bool:
        """Whether any flag matches."""
        return any(map(pattern.match, self.flags))
