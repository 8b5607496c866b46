"""Text that makes NVRTC describe kernels' parameters, and the reading of what it says.

A kernel template that is declared and never defined has a mangled name, yet leaves the PTX and the cubin as they were.
So the answers are the template arguments of such names: a kernel's type, and numbers that measure its parameters.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from cuda.core._code import shapes
from cuda.core._code.elements import ELEMENTS, Element, element_of
from cuda.core._code.mangling import Type, demangle
from cuda.core._code.signature import Parameter, from_kind, from_shaped, from_type
from cuda.core._code.type_record import Answer
from cuda.core._compiler.probing.kernel_scan import Guess

MAX_LANES = 64
EVERY_PARAMETER = (1 << 64) - 1
# Some sources redefine these, as in `#define float double`. A probe then fails, unless they are undefined before it.
KEYWORDS = re.findall(
    r"\w+", "bool true false const constexpr volatile int long short float double unsigned signed char"
)

_SCOPE = "__cuda_core_probe"
_PREFIX = "__cc_"
# The questions are numbered from this line. No source is that long, so a line in the log tells which question failed.
_FIRST_LINE = 70_000_000
# What an enum or a struct may consist of, with the macro that says that it exists. A plain char may hold anything.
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
# A mangled name tells all about these, as no source can give their names to types of its own.
_BUILT_IN = {"void", "char", *(name for name, macro in _SCALARS.items() if not macro)}
_CLASS, _ENUM, _POINTER, _CONST, _ALL_BITS_COUNT, _HAS_FLOATS_OR_GAPS, _HAS_ELEMENTS = 1, 2, 4, 8, 16, 32, 64

# Each $ becomes a prefix that keeps a name clear of the user's macros. The assertion ends any unfinished declaration.
_OPENING = 'static_assert(true, "");\nnamespace $ { template <class> __global__ void $answer(); }\n'
_TEMPLATES = """namespace $ {
typedef decltype(sizeof 0) $N;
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

template <class $T, bool = __is_enum($T)> struct $index : $is<0> {};
SCALARS
template <class $T> struct $index<$T*, false> : $index<unsigned long> {};
template <class $T> struct $index<$T, true>
    : $is<$same<__underlying_type($T), char>::$v ? $index<signed char>::$v : $index<__underlying_type($T)>::$v> {};

// To learn a struct's members, initialize it at compile time with spies. Each notes the type that it is converted to.
struct $list { $N $count, $at[MAX_LANES + 1]; };  // An entry is 256 * offset + index. The last one takes any excess.
struct $walk { $list* $found; $N $start, $end, $alignment; };
template <class $T, bool = __is_class($T) && __is_aggregate($T) && __is_standard_layout($T) && !$index<$T>::$v
    && sizeof($T) <= 32768>
struct $visit {
    static constexpr __device__ void $add($list& $l, $N $o) {
        if ($index<$T>::$v && $l.$count <= MAX_LANES) $l.$at[$l.$count++] = 256 * $o + $index<$T>::$v;
    }
};
constexpr __device__ $N $round($N $n, $N $step) { return ($n + $step - 1) / $step * $step; }
struct $spy {
    $walk* $w;
    template <class $U, class = decltype($U{})> constexpr __device__ operator $U() && {
        const $N $o = $round($w->$end, alignof($U));
        $visit<$U>::$add(*$w->$found, $w->$start + $o);
        $w->$end = __is_empty($U) ? 1ul << 32 : $o + sizeof($U);  // An empty base has no place of its own.
        if (alignof($U) > $w->$alignment) $w->$alignment = alignof($U);
        return $U{};
    }
};
template <class $T, class, class = void> struct $takes : $is<0> {};
template <class $T, $N... $I>
struct $takes<$T, $numbers<$I...>, decltype(void($T{(void($I), $spy())...}))> : $is<1> {};
template <class $T, $N $L, $N $H, $N $M = ($L + $H + 1) / 2, bool = $takes<$T, typename $range<$M>::$t>::$v>
struct $most : $most<$T, $L, $M - 1> {};
template <class $T, $N $L, $N $H, $N $M> struct $most<$T, $L, $H, $M, true> : $most<$T, $M, $H> {};
template <class $T, $N $L> struct $most<$T, $L, $L, $L, true> : $range<$L> {};
template <class $T, $N $L> struct $most<$T, $L, $L, $L, false> : $as<void> {};
template <class $T> struct $visit<$T, true> {
    // Offsets follow from the members' alignments. If those do not explain the size, only the first offset is certain.
    template <$N... $I> static constexpr __device__ void $with($list& $l, $N $o, $numbers<$I...>*) {
        const $N $before = $l.$count;
        $walk $w{&$l, $o, 0, 1};
        void($T{(void($I), $spy{&$w})...});
        if ($round($w.$end, $w.$alignment) != sizeof($T) && $l.$count > $before) {
            $l.$count = $before + ($l.$at[$before] / 256 == $o);
        }
    }
    static constexpr __device__ void $with($list&, $N, void*) {}
    static constexpr __device__ void $add($list& $l, $N $o) {
        $with($l, $o, (typename $most<$T, 0, (sizeof($T) < MAX_LANES ? sizeof($T) : MAX_LANES)>::$t*)nullptr);
    }
};
template <class $T> constexpr __device__ $list $list_of() {
    $list $l{};
    $visit<$T>::$add($l, 0);
    return $l;
}
// The list is a local, as a static member would appear in the code.
template <class $T, $N $P, $N... $I> constexpr __device__ auto $entries($numbers<$I...>*) {
    constexpr $list $l = $list_of<$T>();
    return $as<$numbers<$P, $l.$count, $l.$at[$I]...>>{};
}
template <class $T, $N $P, class = void> struct $members : $as<void> {};
template <class $T, $N $P> struct $members<$T, $P, typename $when<($list_of<$T>().$count > 0)>::$t>
    : decltype($entries<$T, $P>((typename $range<$list_of<$T>().$count>::$t*)nullptr)) {};

template <class $T, bool = $size<$T>::$v != 0> struct $bits : $is<0> {};
template <class $T> struct $bits<$T, true> : $is<__has_unique_object_representations($T)
    ? 16 * $keeps_bits<$T>::$v : 32 * (__is_class($T) && __is_trivially_copyable($T))> {};
template <class $T, bool> struct $measures {
    enum : $N { $whole = 0, $alignment = 0, $part = 0, $inside = 0, $traits = 0 };
    typedef void $L;
};
template <class $T> struct $measures<$T, true> {
    typedef typename $bare<const volatile typename $item<$T>::$t>::$t $L;
    enum : $N { $whole = $size<$T>::$v, $alignment = $size<$L>::$alignment };
    enum : $N { $part = $size<$L>::$v, $inside = $index<$L>::$v, $traits = $bits<$L>::$v };
};
template <class $T, bool $D, $N $B, $N $F> struct $row : $measures<$T, $D> {
    typedef typename $item<$T>::$t $E;
    enum : $N { $bytes = $B, $kind = (__is_class($E) || __is_union($E)) + 2 * __is_enum($E) };
    enum : $N { $flags = $F + $kind + 8 * $same<const $T, $T>::$v + $measures<$T, $D>::$traits };
};
// A class that may be an mdspan, a span or an Array is measured by its elements.
template <class $T, bool $D, class = void> struct $spanned : $row<$T, $D, sizeof($T), 0> {};
template <class $T, bool $D> struct $spanned<$T, $D, decltype(void($T::extent), void((typename $T::element_type*)0))>
    : $row<typename $T::element_type, $D, sizeof($T), 64> {};
template <class $T, bool $D, class = void> struct $value : $spanned<$T, $D> {};
template <class $T, bool $D>
struct $value<$T, $D, decltype(void((typename $T::extents_type*)0), void((typename $T::element_type*)0))>
    : $row<typename $T::element_type, $D, sizeof($T), 64> {};
template <class $T, bool $D> struct $parameter : $value<$T, $D> {};
template <class $T, bool $D> struct $parameter<$T*, $D> : $row<$T, $D, 8, 4> {};
template <class $T, bool $D> struct $parameter<$T&, $D> : $row<$T, $D, 8, 4> {};
template <class $T, bool $D> struct $parameter<$T&&, $D> : $row<$T, $D, 8, 4> {};
template <class $P, $N $I, bool = $P::$kind == 1 && $P::$part != 0> struct $inner : $as<void> {};
template <class $P, $N $I> struct $inner<$P, $I, true> : $members<typename $P::$L, $I> {};
template <class...> struct $all;
template <class, class...> struct $table;
template <$N... $I, class... $P> struct $table<$numbers<$I...>, $P...> : $as<$all<
    $numbers<sizeof...($P), $P::$bytes..., $P::$flags..., $P::$whole..., $P::$alignment..., $P::$part...,
             $P::$inside...>,
    typename $inner<$P, $I>::$t...>> {};
template <$N, class, class...> struct $rows;
template <$N $M, $N... $I, class... $A> struct $rows<$M, $numbers<$I...>, $A...>
    : $table<$numbers<$I...>, $parameter<$A, (($M >> ($I < 63 ? $I : 63)) & 1) != 0>...> {};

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


def _measuring_templates() -> str:
    scalars = ""
    for index, (name, macro) in enumerate(_SCALARS.items(), 1):
        line = f"template <> struct $index<{name}> : $is<{index}> {{}};\n"
        scalars += f"#ifdef {macro}\n{line}#endif\n" if macro else line
    return _TEMPLATES.replace("SCALARS", scalars).replace("MAX_LANES", str(MAX_LANES))


def _prelude(templates: str) -> str:
    refusal = f"#if {' || '.join(f'defined({word})' for word in KEYWORDS)}\n#error\n#endif\n"
    return f'\n\n#line 1 "{_SCOPE}"\n{refusal}{_prefixed(_OPENING + templates)}'


_PRELUDE = _prelude(_measuring_templates())
_SHORT_PRELUDE = _prelude("")
ANSWER_BODY = _prefixed("\nnamespace $ { template <class> __global__ void $answer() {} }\n")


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


class ShortProbe:
    """Asks only for the kernels' types, which is enough if those are built in.

    The compiler takes 8 ms over the templates that measure a type, which is a fifth of a small compile.
    """

    def __init__(self, guesses: Sequence[Guess]) -> None:
        self.text = "\n".join([_SHORT_PRELUDE, *map(_decoy, guesses, range(len(guesses)))]) + "\n"
        subjects = (guess.expression for guess in guesses)
        self._expressions = {each: f"{_SCOPE}::{_PREFIX}answer<decltype({each})>" for each in subjects}
        self.expressions = [*self._expressions, *self._expressions.values()]

    def answers(self, lowered: Callable[[str], str]) -> dict[Question, tuple[str, Answer]] | None:
        """Return what `Probe.answers` would, or None if some type has to be measured after all."""
        answers = {}
        for subject, expression in self._expressions.items():
            if _SCOPE not in (symbol := lowered(subject)):
                pointers = demangle(lowered(expression)).arguments
                types = next((each.target.parameters for each in pointers if each.target), None)
                if types is None or len(rows := list(filter(None, map(_built_in_row, types)))) < len(types):
                    return None
                answers[Question(subject)] = symbol, _answer(types, rows, {}, is_partial=False)
        return answers


def is_mentioned(log: str) -> bool:
    """Whether a log has a diagnostic that the probe caused."""
    return _SCOPE in log or "__nv_name_map" in log


def clashes(symbols: Iterable[str]) -> str:
    """Return text whose errors spell the declarations of `extern "C"` kernels, with their namespaces."""
    declarations = "".join(f'extern "C" __device__ char {symbol};\n' for symbol in symbols)
    return f'\n\n#line 1 "{_SCOPE}"\nnamespace {_SCOPE} {{\n{declarations}}}\n'


def names_from_clashes(log: str) -> dict[str, str]:
    """Read the errors that `clashes` caused, as the qualified name of each symbol."""
    pattern = rf'^{_SCOPE}\(\d+\): error.*?[" ]((?:\w+::)*(\w+))(?:\(.*?\)(?: C)?"|" \(decl)'
    return {symbol: name for name, symbol in re.findall(pattern, log, re.MULTILINE)}


def wrong_calls(names: Iterable[str]) -> str:
    """Return text whose errors list the overloads of each name."""
    calls = "".join(f"::{name}({'0, ' * 999}0);\n" for name in names)
    return f"\n\n__device__ void {_SCOPE}() {{\n{calls}}}\n"


def overloads_from_calls(log: str, name: str) -> list[str]:
    """Read the errors that `wrong_calls` caused, as an expression for each overload of `name`."""
    lists = re.findall(rf'parameters of function "{re.escape(name)}(\(.*\))(?: C)?" does not match', log)
    return [f"static_cast<void (*){parameters}>(&::{name})" for parameters in lists]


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
    numbers = map(int, re.findall(r"Lm(\d+)E", rows_symbol))
    count = next(numbers)
    rows = list(map(_Row, *(list(islice(numbers, count)) for _ in _Row._fields)))
    # Then come the structs whose members are known: each one's position, how many entries follow, and those.
    entries = {index: list(islice(numbers, next(numbers))) for index in numbers}
    types = next((argument.parameters for argument in demangle(function_symbol).arguments), None)
    if types is None:
        types = demangle(symbol).parameters or []
    if is_partial := len(types) != count:  # A type such as a lambda's has no spelling, but it was measured.
        types = [_unspelt(row) for row in rows]
    return _answer(types, rows, entries, is_partial=is_partial)


def _answer(types: list[Type], rows: list[_Row], entries: dict[int, list[int]], *, is_partial: bool) -> Answer:
    parameters = tuple(map(_parameter, types, rows, (entries.get(index, []) for index in range(len(rows)))))
    # The device passes some of the remaining types, such as long double, in fewer bytes than sizeof says.
    sizes = tuple(0 if each.kind == "unknown" else row.size for each, row in zip(parameters, rows, strict=True))
    return Answer(sizes, parameters, is_partial)


def _built_in_row(cpp: Type) -> _Row | None:
    """Return the measures that matter of a built-in type, or of a pointer to one or to a pointer."""
    item = cpp.target or cpp
    if item.repeats != 1 or not (item.target or item.bare in _BUILT_IN):
        return None
    if (element := element_of(item)) is None:
        return _Row(8, 0, 0, 0, 0, 0)
    flags = _ALL_BITS_COUNT if element.kind == "integer" else 0
    return _Row(8 if cpp.target else element.size, flags, element.size, element.alignment, element.size, 0)


def _unspelt(row: _Row) -> Type:
    """Make up a type from its measures, for a parameter whose type has no name that can be written."""
    if row.flags & _HAS_ELEMENTS:
        return Type(from_kind("record", row.size).spelling)
    name = list(_SCALARS)[row.scalar - 1] if row.scalar and not row.flags & (_CLASS | _ENUM) else ""
    item = Type(name, name, bool(row.flags & _CONST), repeats=row.item and row.whole // row.item)
    if row.flags & _POINTER:
        return Type(f"{'const ' * item.is_const}{name}*" if name else "<pointer>", target=item)
    return item._replace(spelling=name or from_kind(_kind(row), row.size).spelling)


def _kind(row: _Row) -> str:
    return "record" if row.flags & _CLASS else "integer" if row.flags & _ENUM else "unknown"


def _scalar(position: int) -> Element:
    return ELEMENTS[list(_SCALARS)[position - 1]]


def _parameter(cpp: Type, row: _Row, entries: Sequence[int]) -> Parameter:
    if row.flags & _HAS_ELEMENTS:
        if shaped := shapes.read(cpp, row.size):
            pointer = _parameter(
                Type("", target=shaped.element), row._replace(flags=row.flags - _HAS_ELEMENTS), entries
            )
            return from_shaped(shaped, pointer)
        return Parameter(cpp.spelling, "record")
    element = element_of(cpp.target or cpp)
    if element and row.item not in (0, element.size):  # The user's own type, under one of CUDA's names.
        element = None
    members = [(entry >> 8, _scalar(entry & 255)) for entry in entries]
    if element is None and row.scalar:
        element = _scalar(row.scalar)
    elif element is None and _are_lanes(members, row):
        element = Element("record", row.item, row.alignment, members[0][1].scalar, len(members))
    parameter = from_type(cpp, element, _kind(row))
    if cpp.target and row.item:
        parameter = parameter._replace(pointee_size=row.whole, pointee_alignment=row.alignment)
    if parameter.scalar and not parameter.scalar.endswith("int128"):
        return parameter
    is_integral = True if row.flags & _ALL_BITS_COUNT else False if row.flags & _HAS_FLOATS_OR_GAPS else None
    return parameter._replace(members=tuple((at, str(one.scalar)) for at, one in members), is_integral=is_integral)


def _are_lanes(members: Sequence[tuple[int, Element]], row: _Row) -> bool:
    """Whether a struct is numbers of one type and nothing else. Integers with spare bits are bit-fields."""
    if len({one for _, one in members}) != 1 or len(members) * members[0][1].size != row.item:
        return False
    return members[0][1].kind != "integer" or bool(row.flags & _ALL_BITS_COUNT)
