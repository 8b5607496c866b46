"""Read the part of the Itanium C++ name mangling that kernels use."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

MAX_SYMBOL = 16_384
MAX_NESTING = 48
MAX_REPEATS = 1 << 48  # No array that large fits in memory.
MAX_SPELLING = 16_384
MAX_SPELLING_IN_ALL = 1 << 20  # The total over all types, since one back reference can stand for thousands.

# fmt: off
_BUILTINS = {
    "v": "void", "b": "bool", "c": "char", "a": "signed char", "h": "unsigned char", "s": "short",
    "t": "unsigned short", "i": "int", "j": "unsigned int", "l": "long", "m": "unsigned long", "x": "long long",
    "y": "unsigned long long", "n": "__int128", "o": "unsigned __int128", "f": "float", "d": "double",
    "e": "long double", "g": "__float128", "w": "wchar_t", "Du": "char8_t", "Ds": "char16_t", "Di": "char32_t",
    "Dn": "decltype(nullptr)",
}
# fmt: on
_BUILTIN = re.compile("|".join(_BUILTINS))
_LENGTH = re.compile(r"L?([1-9]\d{0,4})")
_SUBSTITUTION = re.compile(r"S([0-9A-Z]{0,3})_")
_TEMPLATE_PARAMETER = re.compile(r"T(\d{0,4})_")
_QUALIFIERS = re.compile(r"r?V?K|r?V|r")
_ARRAY = re.compile(r"A(\d{0,18})_")
_VALUE = re.compile(r"(n?)([0-9a-f]*)E")
_UNNAMED_SCOPE = re.compile(r"_GLOBAL__N|_INTERNAL_")
# In relocatable code, nvcc starts the symbol of a static thing with this and a name for its file, of the given length.
_STATIC_PREFIX = re.compile(r"__nv_static_(\d{1,5})_")
_CLOSURE_NUMBER = re.compile(r"(\d{0,9})_")
_DISCRIMINATOR = re.compile(r"_\d|__\d+_")
_STRUCTOR = re.compile(r"[CD][0-2]")
# The inline namespaces by which libcu++ and Thrust keep their versions apart.
_VERSION_SCOPE = re.compile(r"__\d+$|THRUST_\d+_\w*NS$|_V_\d+_SM\w*$")


class Type(NamedTuple):
    """A C++ type or template argument. `spelling` is how it is written in source."""

    spelling: str
    bare: str = ""  # Without qualifiers and array bounds.
    is_const: bool = False
    target: "Type | None" = None  # What a pointer or a reference points to.
    repeats: int = 1  # The product of an array's bounds, or 0 if one is left open.
    is_local: bool = False  # It is in an unnamed namespace, which its spelling leaves out.
    parameters: "list[Type] | None" = None  # Of a function type.
    pack: "list[Type] | None" = None  # The members of a variadic template's pack.
    arguments: "list[Type] | None" = None  # Of a template instance.
    is_generic: bool = False  # A template parameter, or a member of something that may depend on one.
    is_opaque: bool = False  # Such a member: it may be an alias of any type.


class Function(NamedTuple):
    name: str  # With its namespaces, without template arguments.
    full_name: str
    arguments: list[Type]
    parameters: list[Type] | None  # None if the mangling goes beyond this parser.


@functools.lru_cache(maxsize=1024)
def demangle(symbol: str, as_source: bool = False) -> Function:
    """Return what can be read from a symbol. An unmangled or unreadable one is its own name.

    `as_source` keeps what a compiler needs and a reader does not: `volatile`, and the types of template values.
    """
    plain = _without_static_prefix(symbol)
    if not plain.startswith("_Z") or len(plain) > MAX_SYMBOL:
        return Function(plain, plain, [], None)
    parser = _Parser(plain, as_source)
    try:
        return parser.function()
    except (ValueError, IndexError):
        return Function(parser.function_name or symbol, parser.full_name or parser.function_name or symbol, [], None)


def stable(symbol: str) -> str:
    """Return a symbol without the names of its file and its unnamed namespaces, which may differ from run to run."""
    symbol = _without_static_prefix(symbol)
    while found := re.search(rf"(\d{{1,5}})(?={_UNNAMED_SCOPE.pattern})", symbol):
        symbol = symbol[: found.start()] + symbol[found.end() + int(found[1]) :]
    return symbol


def _without_static_prefix(symbol: str) -> str:
    found = _STATIC_PREFIX.match(symbol)
    return (found and symbol[found.end() + int(found[1]) + 1 :]) or symbol


def _named(spelling: str) -> Type:
    if len(spelling) > MAX_SPELLING:  # Back references let a short symbol spell an enormous type.
        raise ValueError
    return Type(spelling, spelling)


def _flatten(types: list[Type]) -> list[Type]:
    flat = [item for each in types for item in ([each] if each.pack is None else each.pack)]
    if sum(len(item.spelling) + 1 for item in flat) > MAX_SPELLING:
        raise ValueError
    return flat


def _listed(types: list[Type]) -> str:
    return ", ".join(item.spelling for item in _flatten(types))


def _each(wrap: Callable[[Type], Type], inner: Type) -> Type:
    """Apply `wrap` to a type, or to each member of a pack."""
    return wrap(inner) if inner.pack is None else inner._replace(pack=[wrap(item) for item in inner.pack])


def _pointer_to(target: Type, mark: str = "*") -> Type:
    spelling = target.spelling + mark
    if target.parameters is not None or target.spelling.endswith("]"):
        spelling = re.sub(r" ?(?=[(\[])", lambda _: f" ({mark.lstrip()})", target.spelling, count=1)
    return _named(spelling)._replace(target=target)


def _volatile(inner: Type) -> Type:
    return inner._replace(spelling=f"{inner.spelling} volatile" if inner.target else f"volatile {inner.spelling}")


def _const(inner: Type) -> Type:
    spelling = f"{inner.spelling} const" if inner.target else f"const {inner.spelling}"
    return inner if inner.is_const else inner._replace(spelling=spelling, is_const=True)


class _Parser:
    """A recursive-descent parser. It raises `ValueError` or `IndexError` at whatever it cannot read.

    A symbol refers back to earlier names and types by their position in `substitutions`, so each method must add to
    that list exactly where the ABI says.
    """

    def __init__(self, symbol: str, as_source: bool) -> None:
        self.text, self.position, self.as_source = symbol, 2, as_source
        self.function_name = self.full_name = ""
        self.substitutions: list[Type] = []
        self.template_arguments: list[Type] = []
        self.depth = self.spelt = 0
        # For each substitution that a local name's function template has added, where its type starts, if it is one.
        self.borrowed: dict[int, int | None] = {}
        self.starts: dict[int, int] = {}  # Where the type of each substitution starts.

    def function(self) -> Function:
        name = self.name()
        self.full_name, self.template_arguments = name.spelling, name.arguments or []
        if name.arguments is not None:
            self.type()  # Only templates spell their return type.
        parameters = []
        while self.position < len(self.text):
            parameters.append(self.type())
        known = [item for item in _flatten(parameters) if item.spelling != "void"] if parameters else None
        return Function(self.function_name, name.spelling, self.template_arguments, known)

    def take(self, text: str) -> bool:
        """Move past `text` if it comes next, and say whether it did."""
        found = self.text.startswith(text, self.position)
        self.position += found * len(text)
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def until_end(self, read: Callable[[], Type]) -> list[Type]:
        items = []
        while not self.take("E"):
            items.append(read())
        return items

    def nested(self, read: Callable[[], Type]) -> Type:
        """Call `read` one level deeper, within limits that keep a symbol from using up the stack or memory."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise ValueError
        result = read()
        self.depth -= 1
        return self.counted(result)

    def counted(self, result: Type) -> Type:
        self.spelt += sum(len(item.spelling) + 1 for item in result.pack or [result])
        if self.spelt > MAX_SPELLING_IN_ALL:
            raise ValueError
        return result

    def name(self, is_enclosing: bool = False) -> Type:
        """Read a name part by part. Each part but the last can be referred back to.

        `is_enclosing` says that it names the function around a local type.
        """
        if self.depth and self.take("Z"):
            return self.local_name(is_enclosing)
        is_nested, is_function = self.take("N"), self.depth == 0
        if is_nested and is_enclosing:
            self.match(_QUALIFIERS)
        current, is_new = (_named("std"), False) if self.take("St") else (None, False)
        needs_part = True
        while needs_part or (not self.take("E") if is_nested else self.text.startswith("I", self.position)):
            needs_part = False
            if current and is_new:
                self.substitutions.append(self.counted(current))
            is_new = True
            if current is None and (found := self.match(_SUBSTITUTION)):
                current, is_new = self.substitution(int(found[1] or "-1", 36) + 1), False
            elif current is None and (found := self.match(_TEMPLATE_PARAMETER)):
                current = self.template_arguments[int(found[1] or -1) + 1]._replace(is_generic=True)
            elif current and self.take("I"):
                arguments = self.until_end(lambda: self.nested(self.argument))
                current = _named(f"{current.spelling}<{_listed(arguments)}>")._replace(
                    arguments=arguments,
                    is_generic=bool(self.template_arguments),
                    is_opaque=current.is_opaque,
                    is_local=current.is_local,
                )
            elif current and is_enclosing and self.match(_STRUCTOR):
                current = _named(f"{current.spelling}::{current.spelling.partition('<')[0].rpartition('::')[2]}")
            else:
                current = self.member(current)
                if is_function:
                    self.function_name = current.spelling
        assert current is not None
        if is_new and not is_function and not is_enclosing:
            self.substitutions.append(current)
        return current

    def local_name(self, is_enclosing: bool) -> Type:
        """Read a lambda or a class that is declared in a function, or the call operator of such a lambda."""
        outer, first = self.template_arguments, len(self.substitutions)
        function = self.nested(lambda: self.name(is_enclosing=True))
        if function.arguments is not None:
            self.template_arguments = function.arguments
            self.type()
        parameters = self.parameter_list()
        if function.arguments is not None:
            self.borrowed |= {n: self.starts.get(n) for n in range(first, len(self.substitutions))}
        if is_enclosing and not (self.take("NK") or self.take("N")):
            raise ValueError
        scope = _named(f"{function.spelling}({parameters})")._replace(is_local=True)
        if self.take("Ul"):
            parameters = self.parameter_list()
            if not (found := self.match(_CLOSURE_NUMBER)):
                raise ValueError
            result = _named(f"{scope.spelling}::{{lambda({parameters})#{int(found[1] or -1) + 2}}}")
        else:
            result = self.member(scope)
        self.template_arguments = outer
        self.substitutions.append(result := result._replace(is_local=True))
        if is_enclosing:
            if not self.take("clE"):
                raise ValueError
            result = _named(f"{result.spelling}::operator()")
        self.match(_DISCRIMINATOR)
        return result

    def parameter_list(self) -> str:
        return _listed([item for item in self.until_end(self.type) if item.spelling != "void"])

    def substitution(self, index: int) -> Type:
        """A template parameter in a substitution means that of the function which uses it, so it is read again."""
        if index not in self.borrowed:
            return self.substitutions[index]
        if (start := self.borrowed[index]) is None:
            if self.substitutions[index].is_generic:
                raise ValueError
            return self.substitutions[index]
        state = self.position, self.substitutions[:], dict(self.starts), dict(self.borrowed)
        self.position = start
        result = self.type()
        self.position, self.substitutions, self.starts, self.borrowed = state
        return result

    def member(self, scope: Type | None) -> Type:
        """Read one identifier, and join it to its scope."""
        if not (found := self.match(_LENGTH)) or self.position + int(found[1]) > len(self.text):
            raise ValueError
        self.position += int(found[1])
        identifier = self.text[found.end() : self.position]
        is_unnamed = bool(_UNNAMED_SCOPE.match(identifier))
        is_hidden = is_unnamed or (scope is not None and _VERSION_SCOPE.match(identifier))
        parts = (scope.spelling if scope else "", "" if is_hidden else identifier)
        is_opaque = scope is not None and scope.is_generic
        return _named("::".join(filter(None, parts)))._replace(
            is_generic=is_opaque, is_opaque=is_opaque, is_local=is_unnamed or (scope is not None and scope.is_local)
        )

    def argument(self) -> Type:
        if self.take("J"):
            return Type("", pack=_flatten(self.until_end(lambda: self.nested(self.argument))))
        if self.take("X"):
            if (found := self.match(_TEMPLATE_PARAMETER)) and self.take("E"):
                return self.template_arguments[int(found[1] or -1) + 1]
            raise ValueError
        if not self.take("L"):
            return self.type()
        kind = self.type()
        if not (found := self.match(_VALUE)):
            raise ValueError
        if kind.spelling == "bool":
            return _named("false" if found[2] == "0" else "true")
        value = f"{'-' if found[1] else ''}{found[2]}"
        return _named(f"({kind.spelling}){value or 0}" if self.as_source else value)

    def type(self) -> Type:
        start, count = self.position, len(self.substitutions)
        result = self.nested(self.compound)
        if len(self.substitutions) > count:
            self.starts[len(self.substitutions) - 1] = start
        return result

    def compound(self) -> Type:
        if found := self.match(_BUILTIN):
            return _named(_BUILTINS[found[0]])
        if found := self.match(_QUALIFIERS):
            result = _each(_const, self.type()) if "K" in found[0] else self.type()
            if "V" in found[0] and self.as_source:
                result = _each(_volatile, result)
        elif self.take("P"):
            result = _each(_pointer_to, self.type())
        elif self.take("R"):
            result = _each(lambda inner: _pointer_to(inner, "&"), self.type())
        elif self.take("O"):
            result = _each(lambda inner: _pointer_to(inner, "&&"), self.type())
        elif self.take("M"):
            owner = self.type()
            result = _pointer_to(self.type(), f" {owner.spelling}::*")._replace(target=None)
        elif self.take("Dp"):
            result = self.type()
        elif found := self.match(_ARRAY):
            element = self.type()
            spelling = re.sub(r"(?=\[)|$", f"[{found[1]}]", element.spelling, count=1)
            result = _named(spelling)._replace(
                bare=element.bare,
                is_const=element.is_const,
                repeats=min(int(found[1] or 0) * element.repeats, MAX_REPEATS),
                is_local=element.is_local,
                is_opaque=element.is_opaque,
            )
        elif self.take("F"):
            self.take("Y")
            returns = self.type()
            parameters = [item for item in _flatten(self.until_end(self.type)) if item.spelling != "void"]
            result = _named(f"{returns.spelling} ({_listed(parameters)})")._replace(parameters=parameters)
        else:
            return self.name()
        self.substitutions.append(result)
        return result
