"""The names by which people ask for kernels. `lowered` maps the name expressions of a compile to their symbols."""

import difflib
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from cuda.core._code.load_errors import not_found
from cuda.core._code.mangling import demangle

_MOST_LISTED = 8


def is_of_the_runtime(symbol: str) -> bool:
    """Whether a kernel came with the device runtime, which is linked for kernels that launch kernels."""
    return symbol.startswith("__nv_static_") and "_cuda_device_runtime_cu_" in symbol


def readable(symbols: Sequence[str], lowered: Mapping[str, str]) -> list[str]:
    """Give each kernel the plainest name that finds it and no other."""
    symbols = [symbol for symbol in symbols if not is_of_the_runtime(symbol)]
    functions = [demangle(symbol) for symbol in symbols]
    uses = Counter(name for function in functions for name in {function.name, function.full_name})
    expressions = {symbol: expression for expression, symbol in lowered.items()}
    return sorted(
        expressions.get(symbol) or (function.full_name if uses[function.full_name] == 1 else symbol)
        for symbol, function in zip(symbols, functions, strict=True)
    )


class Names:
    """Every C++ name of some kernels. Namespaces and template arguments can be left out."""

    def __init__(self, symbols: Sequence[str], lowered: Mapping[str, str]) -> None:
        self._symbols, self._lowered = set(symbols), lowered
        self._functions = {symbol: demangle(symbol) for symbol in symbols if not is_of_the_runtime(symbol)}
        spellings = [(expression, symbol) for expression, symbol in lowered.items() if symbol in self._functions]
        spellings += [(text, symbol) for symbol, f in self._functions.items() for text in {f.name, f.full_name}]
        self._whole: defaultdict[str, set[str]] = defaultdict(set)
        for text, symbol in spellings:
            self._whole[_normalized(text)].add(symbol)

    def symbol_for(self, name: str, guess: str) -> str:
        """Return the one symbol that a name means, unless `guess` is a symbol or there is no such one."""
        return matches.pop() if guess not in self._symbols and len(matches := self._matches(name)) == 1 else guess

    def resolve(self, name: str) -> str:
        """Return the one symbol that a name means."""
        if len(matches := self._matches(name)) == 1:
            return matches[0]
        raise not_found(self._ambiguity(name, set(matches)) if matches else self._absence(name))

    def _matches(self, name: str) -> list[str]:
        if symbols := self._whole.get(wanted := _normalized(name)):
            return list(symbols)
        texts = self._by_last_part.get(wanted.rpartition("::")[2], ())
        return list({symbol for text in texts if text.endswith(f"::{wanted}") for symbol in self._whole[text]})

    @functools.cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        """A name that lacks some namespaces is looked for among those with the same last part."""
        texts = defaultdict(list)
        for text in self._whole:
            texts[text.rpartition("::")[2]].append(text)
        return texts

    def _ambiguity(self, name: str, matches: set[str]) -> str:
        rows = [
            f"\n  {symbol}: {f.full_name}({', '.join(each.spelling for each in f.parameters or ())})"
            for symbol, f in self._functions.items()
            if symbol in matches
        ]
        return f"{name!r} could mean {len(rows)} kernels. Ask for one by its symbol:{''.join(rows[:_MOST_LISTED])}"

    def _absence(self, name: str) -> str:
        names = readable(list(self._functions), self._lowered)
        nearest = difflib.get_close_matches(name, names, _MOST_LISTED, cutoff=0.5 * (len(names) > _MOST_LISTED))
        problem = f"there is no kernel named {name!r}."
        if nearest:
            problem += f" Nearest: {', '.join(nearest)}."
        if "<" in name or not names:
            problem += " A template is compiled only for the instances in compile(name_expressions=[...])."
        return problem


def variable_symbol(name: str) -> str:
    """Mangle a variable's qualified name. A variable outside any namespace keeps its plain name."""
    parts = name.removeprefix("::").split("::")
    return parts[0] if len(parts) == 1 else f"_ZN{''.join(f'{len(part)}{part}' for part in parts)}E"


def _normalized(name: str) -> str:
    return "".join(name.split()).removeprefix("&").removeprefix("::")
