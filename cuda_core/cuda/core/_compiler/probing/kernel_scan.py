"""Guess a source's kernels from its text, so that the compile itself can be asked for their types.

The compiler confirms each guess, so a wrong or a missing one costs only time.
"""

import re
from collections import Counter
from typing import NamedTuple

from cuda.core._code import source_text

MAX_NAMESPACES = 16

KERNEL_MARK = re.compile(r"\b__global__\b|\(\s*+global\s*+\)")
_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
_ATTRIBUTE = re.compile(rf"\b__\w+__\s*{_PARENTHESES}")
_KERNEL = re.compile(r"\b__global__\b[\w\s]{0,256}?\b([A-Za-z_]\w*+)\s*+\(")
_NAMESPACE = re.compile(r"\s*+((?:inline\s++)?namespace\s++)(\w++(?:\s*+::\s*+\w++)*+)\s*+\{")
_C_BLOCK = re.compile(r'\s*+extern\s*+"C"\s*+\{')
# Static kernels are not guessed, because naming one would silence the warning that it is unused. Any word but these
# could be a macro for `static`.
_PLAIN_WORDS = frozenset({"extern", "C", "__global__", "void"})
# A name such as uint32_t counts only if passed by value: a typedef can have an alignment, which no mangled name shows.
_BUILT_IN = (
    r"(?:const|volatile|__restrict__|void|bool|char|short|int|long|float|double|(?:un)?signed)\b[\s*]*+"
    r"|(?:size_t|u?int\d+_t)\s++(?=\w++\s*+[,)])"
)
_BUILT_IN_PARAMETERS = re.compile(rf"(?:\s*+(?:{_BUILT_IN})++\w*+\s*+,?)*+\s*+\)")


class Guess(NamedTuple):
    """A kernel's name, and each namespace around it as the words that open it and its name."""

    name: str
    scopes: tuple[tuple[str, str], ...] = ()

    @property
    def expression(self) -> str:
        return "&::" + "::".join([*(name for _, name in self.scopes), self.name])


class Guesses(NamedTuple):
    """`is_complete` says that the text can hold no other kernel, except for instances that name expressions ask for.

    `look_built_in` says that the parameters of `kernels` read like built-in types and pointers to them.
    """

    kernels: list[Guess]
    is_complete: bool
    templates: tuple[Guess, ...] = ()
    look_built_in: bool = False


def guess_kernels(source: str) -> Guesses:
    text = source_text.without_comments(source.replace("\\\n", ""))
    marks = len(KERNEL_MARK.findall(text))
    if not marks:
        return Guesses([], True)
    code = source_text.COMMENT_OR_LITERAL.sub(lambda found: found[0] if found[0] == '"C"' else "0", text)
    blocks: list[tuple[str, str] | str] = []  # Each is a namespace, "C" or "other".
    declared: list[tuple[Guess, bool]] = []  # Each guess, and whether it is a definition that could be an overload.
    templates, refused, with_other_types = [], set(), set()
    for statement in re.split(r"(?<=[;{}])", _ATTRIBUTE.sub(" ", _DIRECTIVE.sub("", code))):
        if kernel := _KERNEL.search(statement):
            words = set(re.findall(r"\w+", statement[: kernel.start(1)]))
            guess = Guess(kernel[1], tuple(block for block in blocks if isinstance(block, tuple)))
            if "template" in words:
                templates.append(guess)
            elif len(blocks) <= MAX_NAMESPACES and "other" not in blocks:
                declared.append((guess, statement.endswith("{") and "C" not in words and "C" not in blocks))
                if "static" in words or not (words <= _PLAIN_WORDS or "C" in words):
                    refused.add(guess)
                if not _BUILT_IN_PARAMETERS.match(statement, kernel.end()):
                    with_other_types.add(guess)
        if statement.endswith("{"):
            namespace = _NAMESPACE.fullmatch(statement)
            blocks.append((namespace[1], namespace[2]) if namespace else "C" if _C_BLOCK.match(statement) else "other")
        elif statement.endswith("}") and blocks:
            blocks.pop()
    # An overloaded name has no address, and the attempt to take it would waste the compile.
    bodies = Counter(guess for guess, is_overload in declared if is_overload)
    names = [guess.name for guess in templates]
    refused |= {guess for guess, _ in declared if bodies[guess] > 1 or guess.name in names}
    kernels = [guess for guess, _ in declared if guess not in refused]
    uses = Counter(re.findall(r"\w+", text)) if templates else Counter()
    is_complete = marks == len(kernels) + sum(uses[name] == 1 for name in names)
    look_built_in = with_other_types.isdisjoint(kernels)
    return Guesses(list(dict.fromkeys(kernels)), is_complete, tuple(dict.fromkeys(templates)), look_built_in)
