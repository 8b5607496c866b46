"""Text that makes NVRTC describe kernels' parameters, and the reading of what it says.

A kernel template that is declared and never defined has a mangled name, yet leaves the PTX and the cubin as they were.
So the answers are the template arguments of such names: a kernel's type, and numbers that measure its parameters.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cuda.core._code.elements import ELEMENTS, Element, element_of
from cuda.core._code.mangling import Type, demangle
from cuda.core._code.signature import Parameter, from_kind, from_type
from cuda.core._code.type_record import Answer
from cuda.core._compiler.probing.kernel_scan import Guess

MAX_LANES = 64
EVERY_PARAMETER = (1 << 64) - 1

_SCOPE = "__cuda_core_probe"
_PREFIX = "__cc_"
# The questions are numbered from this line. No source is that long, so a line in the log tells which question failed.
_FIRST_LINE = 70_000_000
# What an enum or a struct may consist of, with the macro that says that it exists.
_SCALARS = {
    **dict.fromkeys(("float", "double", "int", "unsigned int", "long", "unsigned long", "long long"), ""),
    **dict.fromkeys(("unsigned long long", "short", "unsigned short", "signed char", "unsigned char", "bool"), ""),
    **dict.fromkeys(("wchar_t", "char16_t", "char32_t"), ""),
    "char8_t": "__cpp_char8_t",
    **dict.fromkeys(("__int128", "unsigned __int128"), "__CUDACC_RTC_INT128__"),
    "__half": "__CUDA_FP16_TYPES_EXIST__",
    "__nv_bfloat16": "__CUDA_BF16_TYPES_EXIST__",
    **dict.fromkeys(("__nv_fp8_e4m3", "__nv_fp8_e5m2"), "__CUDA_FP8_TYPES_EXIST__"),
}
# Some sources `#define float double` or `#define int long long`, so the probe avoids those keywords.
_SPELLINGS = {"float": "decltype(0.f)", "double": "decltype(0.)", "int": "signed", "unsigned int": "unsigned"}
_CLASS, _ENUM, _POINTER, _CONST = 1, 2, 4, 8
_MIXED = len(_SCALARS) + 2  # In place of a scalar, for a struct with members of several types.

# Each $ becomes a prefix that keeps a name clear of the user's macros. The assertion ends any unfinished declaration.
_TEMPLATES = """static_assert(true, "");
namespace $ {
typedef decltype(sizeof 0) $N;
template <class> __global__ void $answer();
template <$N...> struct $numbers;
template <$N $V> struct $is { enum : $N { $v = $V }; };
template <class $T> struct $as { typedef $T $t; };
template <bool> struct $when {};
template <> struct $when<true> : $as<void> {};
template <class, class> struct $same : $is<0> {};
template <class $T> struct $same<$T, $T> : $is<1> {};

template <class, $N> struct $twice;
template <$N... $I> struct $twice<$numbers<$I...>, 0> : $as<$numbers<$I..., (sizeof...($I) + $I)...>> {};
template <$N... $I>
struct $twice<$numbers<$I...>, 1> : $as<$numbers<$I..., (sizeof...($I) + $I)..., 2 * sizeof...($I)>> {};
template <$N $V> struct $range : $twice<typename $range<$V / 2>::$t, $V % 2> {};
template <> struct $range<0> : $as<$numbers<>> {};

template <class $T> struct $item : $as<$T> {};
template <class $T, $N $V> struct $item<$T[$V]> : $item<$T> {};
template <class $T> struct $item<$T[]> : $item<$T> {};
template <class $T> struct $bare : $as<$T> {};
template <class $T> struct $bare<const volatile $T> : $as<$T> {};
template <class $T, class = void> struct $size : $is<0> { enum : $N { $alignment = 0 }; };
template <class $T>
struct $size<$T, typename $when<(sizeof($T) > 0)>::$t> : $is<sizeof($T)> { enum : $N { $alignment = alignof($T) }; };

// This initializes a member of type S, and enters an aggregate. A union or a class with constructors stops it.
template <class $S> struct $only {
    template <class $U, class = typename $when<$same<$U, $S>::$v>::$t> __device__ operator $U() &&;
    template <class $U, class = void, class = typename $when<
        !$same<$U, $S>::$v && (__is_union($U) || (__is_class($U) && !__is_aggregate($U)))>::$t>
    __device__ operator $U() && = delete;
};
struct $any { template <class $U> __device__ operator $U() &&; };
template <class $T, class $S, class, class = void> struct $takes : $is<0> {};
template <class $T, class $S, $N... $I>
struct $takes<$T, $S, $numbers<$I...>, decltype(void($T{(void($I), $only<$S>())...}))> : $is<1> {};
template <class $T, class $S, class, class = void> struct $takes_more : $is<0> {};
template <class $T, class $S, $N... $I>
struct $takes_more<$T, $S, $numbers<$I...>, decltype(void($T{(void($I), $only<$S>())..., $any()}))> : $is<1> {};
template <class $T, class $S, class $R, bool = $takes<$T, $S, $R>::$v> struct $takes_exactly : $is<0> {};
// Integers can be bit-fields. Spare bits give a value several representations, and unnamed ones do not survive a copy.
template <class $T, class = void> struct $keeps_bits : $is<1> {};
#ifdef __has_builtin
#if __has_builtin(__builtin_bit_cast)
template <$N $V> struct $raw { unsigned char $b[$V]; };
template <class $T, class = void> struct $copies : $is<0> {};
template <class $T> struct $copies<$T, typename $when<
    (__builtin_bit_cast($raw<sizeof($T)>, __builtin_bit_cast($T, $raw<sizeof($T)>{})), true)>::$t> : $is<1> {};
template <class $T>
struct $keeps_bits<$T, typename $when<__has_unique_object_representations($T)>::$t> : $copies<$T> {};
#endif
#endif
template <class $T, class $S, class $R> struct $takes_exactly<$T, $S, $R, true> : $is<!$takes_more<$T, $S, $R>::$v
    && (__is_class($S) || !__has_unique_object_representations($S)
        || (__has_unique_object_representations($T) && $keeps_bits<$T>::$v))> {};
template <class $T, class $S, bool = sizeof($T) % sizeof($S) == 0 && sizeof($T) / sizeof($S) <= MAX_LANES>
struct $made_of : $is<0> {};
template <class $T, class $S>
struct $made_of<$T, $S, true> : $takes_exactly<$T, $S, typename $range<sizeof($T) / sizeof($S)>::$t> {};

template <$N> struct $scalar;
template <class> struct $index : $is<0> {};
SCALARS
// Each trial takes half a millisecond, so the search is for the first member's type, and a pointer there ends it.
template <class $T, $N $I, class = void> struct $starts_with : $is<0> {};
template <class $T, $N $I>
struct $starts_with<$T, $I, decltype(void($T{$only<typename $scalar<$I>::$t>()}))> : $is<1> {};
struct $address { template <class $U> __device__ operator $U*() &&; };
template <class $T, class = void> struct $has_pointer : $is<0> {};
template <class $T> struct $has_pointer<$T, decltype(void($T{$address()}))> : $is<1> {};
template <class $T, $N $I, bool = $starts_with<$T, $I>::$v> struct $search : $search<$T, $I + 1> {};
// Count the members of type S at the start of a struct, and see whether another follows them.
template <class $T, class $S, $N $V, bool = $V <= MAX_LANES && $takes<$T, $S, typename $range<$V + 1>::$t>::$v>
struct $mixed : $is<$V <= MAX_LANES && $takes_more<$T, $S, typename $range<$V>::$t>::$v ? MIXED : 0> {};
template <class $T, class $S, $N $V> struct $mixed<$T, $S, $V, true> : $mixed<$T, $S, $V + 1> {};
template <class $T, $N $I, class $S = typename $scalar<$I>::$t, bool = $made_of<$T, $S>::$v>
struct $judge : $mixed<$T, $S, 1> {};
template <class $T, $N $I, class $S> struct $judge<$T, $I, $S, true> : $is<$I> {};
template <class $T, $N $I> struct $search<$T, $I, true> : $judge<$T, $I> {};
template <class $T> struct $search<$T, END, false> : $is<0> {};
// A struct with a reference among its members does not have standard layout.
template <class $T, bool = __is_aggregate($T) && __is_standard_layout($T)> struct $members : $index<$T> {};
template <class $T> struct $members<$T, true> : $search<$T, $has_pointer<$T>::$v ? END : 1> {};
template <class $T, bool = __is_enum($T), bool = __is_class($T) && $size<$T>::$v> struct $content : $index<$T> {};
template <class $T> struct $content<$T, true, false> : $index<__underlying_type($T)> {};
template <class $T> struct $content<$T, false, true> : $members<$T> {};

template <class $T, bool> struct $measures { enum : $N { $whole = 0, $alignment = 0, $part = 0, $inside = 0 }; };
template <class $T> struct $measures<$T, true> {
    typedef typename $bare<const volatile typename $item<$T>::$t>::$t $L;
    enum : $N { $whole = $size<$T>::$v, $alignment = $size<$L>::$alignment };
    enum : $N { $part = $size<$L>::$v, $inside = $content<$L>::$v };
};
template <class $T, bool $D, $N $B, $N $F> struct $row : $measures<$T, $D> {
    typedef typename $item<$T>::$t $E;
    enum : $N { $bytes = $B };
    enum : $N { $flags = $F + (__is_class($E) || __is_union($E)) + 2 * __is_enum($E) + 8 * $same<const $T, $T>::$v };
};
template <class $T, bool $D> struct $parameter : $row<$T, $D, sizeof($T), 0> {};
template <class $T, bool $D> struct $parameter<$T*, $D> : $row<$T, $D, 8, 4> {};
template <class $T, bool $D> struct $parameter<$T&, $D> : $row<$T, $D, 8, 4> {};
template <class $T, bool $D> struct $parameter<$T&&, $D> : $row<$T, $D, 8, 4> {};
template <class... $P> struct $table
    : $as<$numbers<$P::$bytes..., $P::$flags..., $P::$whole..., $P::$alignment..., $P::$part..., $P::$inside...>> {};
template <$N, class, class...> struct $rows;
template <$N $M, $N... $I, class... $A>
struct $rows<$M, $numbers<$I...>, $A...> : $table<$parameter<$A, (($M >> ($I < 63 ? $I : 63)) & 1) != 0>...> {};

// A name expression can also name a variable, which is no kernel.
template <class, $N> struct $ask : $as<void> { typedef void $function; };
template <class... $A, $N $M> struct $ask<void($A...), $M> : $rows<$M, typename $range<sizeof...($A)>::$t, $A...> {
    typedef void $function($A...);
};
template <class $T, $N $M> struct $ask<$T*, $M> : $ask<typename $bare<const volatile $T>::$t, $M> {};
template <class $T, $N $M> struct $ask<$T**, $M> : $ask<void, $M> {};
template <class $T, $N $M> struct $ask<$T&, $M> : $ask<$T, $M> {};
template <class $T, $N $M> struct $ask<$T* const, $M> : $ask<$T*, $M> {};
}
"""


def _prefixed(text: str) -> str:
    return re.sub(r"\$(\w?)", lambda found: _PREFIX + found[1] if found[1] else _SCOPE, text)


def _prelude() -> str:
    scalars = ""
    for index, (name, macro) in enumerate(_SCALARS.items(), 1):
        spelt = _SPELLINGS.get(name, name)
        lines = f"template <> struct $scalar<{index}> : $as<{spelt}> {{}};\n"
        lines += f"template <> struct $index<{spelt}> : $is<{index}> {{}};\n"
        scalars += f"#ifdef {macro}\n{lines}#endif\n" if macro else lines
    text = _TEMPLATES.replace("SCALARS", scalars).replace("END", str(len(_SCALARS) + 1)).replace("MIXED", str(_MIXED))
    return f'\n\n#line 1 "{_SCOPE}"\n' + _prefixed(text.replace("MAX_LANES", str(MAX_LANES)))


_PRELUDE = _prelude()


class Question(NamedTuple):
    """An expression that names a kernel, and what to ask about it.

    `measured` has a bit for each parameter to measure, and its last bit is for all the rest. `is_spelt` asks for the
    kernel's type too, which the compiler refuses to give if it involves an unnamed or a private type.
    """

    subject: str
    measured: int = EVERY_PARAMETER
    is_spelt: bool = True


class _Row(NamedTuple):
    """The measures of a parameter. All but `size` are of the pointee, if it is a pointer."""

    size: int
    flags: int
    whole: int
    alignment: int
    item: int  # The size of an array's innermost item, or else the same as `whole`.
    scalar: int  # A position in _SCALARS, counted from 1.


class Probe:
    """Text to append to a source and name expressions to add, which ask `questions`."""

    def __init__(self, questions: Iterable[Question], guesses: Sequence[Guess] = ()) -> None:
        self.questions = [*questions, *(Question(guess.expression) for guess in guesses)]
        lines = [_PRELUDE, *map(_decoy, guesses, range(len(guesses))), f"#line {_FIRST_LINE}"]
        self._expressions = []
        for number, (subject, measured, is_spelt) in enumerate(self.questions):
            ask = f"{_SCOPE}::{_PREFIX}ask<decltype({' '.join(subject.splitlines())}), {measured}ul>::{_PREFIX}"
            rows, function = f"{_PREFIX}rows{number}", f"{_PREFIX}function{number}"
            lines.append(f"typedef {ask}t {rows}; typedef {f'{ask}function' if is_spelt else 'void'} {function};")
            self._expressions.append((subject, *(f"{_SCOPE}::{_PREFIX}answer<{name}>" for name in (rows, function))))
        self.text = "\n".join(lines) + "\n"
        self.expressions = list(dict.fromkeys(each for three in self._expressions for each in three))

    def answers(self, lowered: Callable[[str], str]) -> dict[Question, tuple[str, Answer]]:
        """Return the symbol that each question turned out to be about, and the answer."""
        answers = {}
        for question, expressions in zip(self.questions, self._expressions, strict=True):
            symbol, rows, function = map(lowered, expressions)
            if _SCOPE not in symbol and "numbers" in rows:
                answers[question] = symbol, _read(symbol, rows, function)
        return answers

    def blamed(self, log: str) -> set[Question]:
        """Return the questions that a failed run's log points to."""
        numbers = {int(line) - _FIRST_LINE for line in re.findall(r"(?:\(|line )(\d{8})\b", log)}
        numbers |= set(map(int, re.findall(rf"{_PREFIX}function(\d+)", log)))
        return {question for number, question in enumerate(self.questions) if number in numbers}

    def nameless(self, log: str) -> set[str]:
        """Return the subjects that, by a failed run's log, name nothing."""
        numbers = {int(line) - _FIRST_LINE for line in re.findall(r"\((\d{8})\): error", log)}
        return {question.subject for number, question in enumerate(self.questions) if number in numbers}


def is_mentioned(log: str) -> bool:
    """Whether a log has a diagnostic that the probe caused."""
    return _SCOPE in log or "__nv_name_map" in log


def clashes(symbols: Iterable[str]) -> str:
    """Return text whose errors name the namespaces of `extern "C"` kernels, which nothing else reveals."""
    declarations = "".join(f'extern "C" __device__ char {symbol};\n' for symbol in symbols)
    return f'\n\n#line 1 "{_SCOPE}"\nnamespace {_SCOPE} {{\n{declarations}}}\n'


def qualified_names(log: str) -> dict[str, str]:
    """Read the errors that `clashes` caused."""
    pattern = rf'^{_SCOPE}\(\d+\): error.*?[" ]((?:\w+::)+(\w+))["(]'
    return {symbol: name for name, symbol in re.findall(pattern, log, re.MULTILINE)}


def _decoy(guess: Guess, number: int) -> str:
    """Declare a stand-in for a guessed kernel, so that a wrong guess does not fail the compile.

    The qualified name finds the stand-in only if the source has no such kernel, as when it is behind a false #if.
    """
    space = f"{_SCOPE}{number}"
    using = f"using namespace ::{space};"
    for opening, name in reversed(guess.scopes):
        using = f"{opening}{name} {{ {using} }}"
    return f"namespace {space} {{ __global__ void {guess.name}(); }} {using}"


def _read(symbol: str, rows_symbol: str, function_symbol: str) -> Answer:
    """Decode the two mangled names that answer a question: one holds the measures, and one the kernel's type."""
    numbers = [int(number) for number in re.findall(r"Lm(\d+)E", rows_symbol)]
    count = len(numbers) // len(_Row._fields)
    rows = [_Row(*numbers[index::count]) for index in range(count)]
    types = next((argument.parameters for argument in demangle(function_symbol).arguments), None)
    if types is None:
        types = demangle(symbol).parameters or []
    if is_partial := len(types) != count:  # A type such as a lambda's has no spelling, but it was measured.
        types = [_unspelt(row) for row in rows]
    parameters = tuple(map(_parameter, types, rows))
    # The device passes some of the remaining types, such as long double, in fewer bytes than sizeof says.
    sizes = tuple(0 if each.kind == "unknown" else row.size for each, row in zip(parameters, rows, strict=True))
    return Answer(sizes, parameters, is_partial)


def _unspelt(row: _Row) -> Type:
    """Make up a type from its measures, for a parameter whose type has no name that can be written."""
    name = list(_SCALARS)[row.scalar - 1] if row.scalar and not row.flags & (_CLASS | _ENUM) else ""
    item = Type(name, name, bool(row.flags & _CONST), repeats=row.item and row.whole // row.item)
    if row.flags & _POINTER:
        return Type(f"{'const ' * item.is_const}{name}*" if name else "<pointer>", target=item)
    return item._replace(spelling=name or from_kind(_kind(row), row.size).spelling)


def _kind(row: _Row) -> str:
    return "record" if row.flags & _CLASS else "integer" if row.flags & _ENUM else "unknown"


def _parameter(cpp: Type, row: _Row) -> Parameter:
    element = element_of(cpp.target or cpp)
    if element and row.item not in (0, element.size):  # The user's own type, under one of CUDA's names.
        element = None
    if element is None and row.scalar not in (0, _MIXED):
        one = ELEMENTS[list(_SCALARS)[row.scalar - 1]]
        dtype = one.dtype if row.flags & _ENUM else None
        element = Element(_kind(row), row.item, row.alignment, one.scalar, row.item // one.size, dtype)
    parameter = from_type(cpp, element, _kind(row))
    if cpp.target and row.item:
        parameter = parameter._replace(pointee_size=row.whole, pointee_alignment=row.alignment)
    return parameter._replace(is_mixed=element is None and row.scalar == _MIXED)
