"""Learn the parameter types of every kernel: in the compile itself if possible, and otherwise right after it.

A `Probe` is text that is appended to the source and makes the compiler describe some kernels. The first probe asks
about the kernels that can be guessed from the source, as part of the real compile. Kernels that it missed cost another
run, which only parses.
"""

import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from cuda.core._cache import dependencies
from cuda.core._code import kernel_facts
from cuda.core._code.elements import element_of
from cuda.core._code.mangling import demangle, stable
from cuda.core._code.type_record import Answer, Facts, KernelFacts
from cuda.core._compiler.backends.nvrtc_api import Run
from cuda.core._compiler.backends.nvrtc_job import OLD_DIALECT, USES_FILES
from cuda.core._compiler.backends.nvrtc_session import Session
from cuda.core._compiler.headers.includes import Scan
from cuda.core._compiler.probing import kernel_scan, type_probe
from cuda.core._compiler.probing.type_probe import Probe, Question, ShortProbe

MAX_ROUNDS = 12

_DEBUG = re.compile(r"-G$|--device-debug$")
_LINKAGE = re.compile(r"--?(dlto|dlink-time-opt|gen-opt-lto|rdc|relocatable-device-code|dc|device-c)(=|$)")
_IDENTIFIER = re.compile(r"(?!_Z|__nv_static_)[\w$]+")
_IN_A_FUNCTION = re.compile(r"\)::|\{lambda")  # No expression outside that function can spell such a type.


class Parsed(Protocol):
    status: int
    log: str

    def lowered(self, expression: str) -> str: ...


class Parser(Protocol):
    """A compiler that can be asked for types: NVRTC's session, or nvcc's."""

    scan: Scan

    def parse(self, appendix: str, expressions: Sequence[str]) -> Parsed:
        """Read the source followed by `appendix`, and find the symbol of each expression."""


def run_with_probe(session: Session, names: Sequence[str]) -> tuple[Run, dict[str, Answer] | None]:
    """Compile, and ask about the name expressions and the plainly declared kernels.

    Return the run, and the answers by symbol. They are None if the probe could not be used.
    """
    guesses = kernel_scan.guess_kernels(session.job.source)
    if not names and not guesses.kernels:
        return session.run(names), {}
    for probe in _probes(session, names, guesses):
        run = session.run(probe.expressions, probe.text)
        # The user must see the log that the source alone gives.
        if type_probe.is_mentioned(run.log):
            break
        if run.status:
            return run, None
        if (found := probe.answers(run.lowered)) is not None:
            answers = dict(found.values())
            # Debug information would describe a pointee that only the probe has instantiated.
            if session.job.has(_DEBUG) and any(map(_may_instantiate, answers.values())):
                run = session.run(names)
            return run, answers
    return session.run(names), None


def _probes(session: Session, names: Sequence[str], guesses: kernel_scan.Guesses) -> Iterator[Probe | ShortProbe]:
    """Yield the probes that the compile itself can carry, the cheapest first."""
    if not session.job.has(USES_FILES) and not session.job.has(OLD_DIALECT):
        if guesses.look_built_in and not names:
            yield ShortProbe(guesses.kernels)
        yield Probe(map(Question, names), guesses.kernels)


def complete(session: Session, run: Run, lowered: Mapping[str, str], answers: dict[str, Answer] | None) -> Facts:
    """Return the facts of all the kernels of a successful run, given what `run_with_probe` learnt."""
    if (ptx := run.output("PTX")).strip(b"\0"):
        facts = kernel_facts.of_ptx(ptx)
    elif answers is not None and _has_only_plain_kernels(session):
        facts = dict.fromkeys(answers, KernelFacts())
    else:
        facts = list_kernels(session, lowered)
    answers = answers or {}
    answers |= ask(session, [symbol for symbol in facts if symbol not in answers], lowered)
    return {symbol: known._replace(answer=answers.get(symbol)) for symbol, known in facts.items()}


def list_kernels(session: Session, names: Iterable[str]) -> Facts:
    """Find the kernels of LTO code, which only a compile to PTX shows."""
    flags = [flag for flag in session.quiet_flags() if not _LINKAGE.match(flag)]
    run = Run(session.create(session.job.source), [*flags, "-rdc=true"], list(names))
    return {} if run.status else kernel_facts.of_ptx(run.output("PTX"))


def ask(
    session: Parser,
    symbols: Iterable[str],
    lowered: Mapping[str, str],
    known: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, Answer]:
    """Parse the source again, to learn the types that the kernels' symbols do not give. One run is usually enough.

    `known` holds, by symbol, expressions for the kernels that the compiler has already named.
    """
    symbols = [symbol for symbol in symbols if not _symbol_gives_types(symbol)]
    if not symbols:
        return {}
    expressions = {symbol: expression for expression, symbol in lowered.items()}
    subjects = {each: [*(known or {}).get(each, ()), *_subjects(each, expressions.get(each))] for each in symbols}
    answers = _ask(session, subjects)
    if lost := [symbol for symbol in symbols if symbol not in answers and _IDENTIFIER.fullmatch(symbol)]:
        answers |= _ask_about_hidden(session, lost)
    # A header that was edited since the compile may describe other types.
    return answers if dependencies.unchanged(session.scan.dependencies(toolkit=False)) else {}


def _ask_about_hidden(session: Parser, symbols: Sequence[str]) -> dict[str, Answer]:
    """Ask about `extern "C"` kernels whose symbol does not name them, for a namespace, a macro or an overload."""
    unhide = _undefine(symbols)
    names = type_probe.names_from_clashes(_parse(session, unhide + type_probe.clashes(symbols), ()).log)
    answers = _ask(session, {symbol: [f"&::{name}"] for symbol, name in names.items()}, unhide)
    if names := {symbol: name for symbol, name in names.items() if symbol not in answers}:
        log = _parse(session, unhide + type_probe.wrong_calls(names.values()), ()).log
        overloads = {symbol: type_probe.overloads_from_calls(log, name) for symbol, name in names.items()}
        answers |= _ask(session, overloads, unhide)
    return answers


def _undefine(macros: Iterable[str]) -> str:
    return "".join(f"\n\n#undef {macro}" for macro in macros)


def _symbol_gives_types(symbol: str) -> bool:
    types = demangle(symbol).parameters
    return types is not None and all(element_of(item := t.target or t) or item.bare == "void" for t in types)


def _subjects(symbol: str, expression: str | None) -> list[str]:
    """List expressions that may name the kernel, best first."""
    if expression:
        return [expression, *_subjects(symbol, None)]
    function = demangle(symbol, as_source=True)
    if _IN_A_FUNCTION.search(function.full_name):
        return []
    address = f"&::{function.full_name}"
    if function.parameters is None:
        return [address] if function.full_name != symbol or _IDENTIFIER.fullmatch(symbol) else []
    return [f"static_cast<void (*)({', '.join(each.spelling for each in function.parameters)})>({address})", address]


def _ask(session: Parser, subjects: Mapping[str, Sequence[str]], preface: str = "") -> dict[str, Answer]:
    """Ask about each symbol through its `subjects`, in rounds, until each has an answer or nothing is left to try."""
    answers: dict[str, Answer] = {}
    nameless: set[str] = set()
    attempts = {symbol: _attempts(each, nameless) for symbol, each in subjects.items() if each}
    pending = {symbol: next(each) for symbol, each in attempts.items()}
    for _ in range(MAX_ROUNDS):
        if not pending:
            break
        probe = Probe(dict.fromkeys(pending.values()))
        run = _parse(session, preface + probe.text, probe.expressions)
        found = {} if run.status else probe.answers(run.lowered)
        nameless |= probe.nameless(run.log)
        # After a failure, the questions that had no part in it are asked again.
        settled = (run.status and probe.blamed(run.log)) or set(probe.questions)
        for symbol, question in list(pending.items()):
            if question in settled:
                answer = None
                if question in found and stable(found[question][0]) == stable(symbol):
                    answer = answers[symbol] = found[question][1]
                try:
                    pending[symbol] = attempts[symbol].send(answer)
                except StopIteration:
                    del pending[symbol]
    return answers


def _attempts(subjects: Sequence[str], nameless: set[str]) -> Generator[Question, Answer | None, None]:
    """Yield the questions about one kernel, from the fullest to the safest. The caller sends in each answer.

    `nameless` holds the subjects that have turned out to name nothing.
    """
    for subject in subjects:
        if (yield Question(subject)):
            return
        if subject in nameless:
            continue
        # To measure a pointee instantiates it, which the source may never do, and may not be able to.
        if answer := (yield Question(subject, measured=0)):
            yield Question(subject, measured=type_probe.EVERY_PARAMETER - _may_instantiate(answer))
            return
        if (yield Question(subject, is_spelt=False)):
            return


def _may_instantiate(answer: Answer) -> int:
    """Return the bits of the parameters that point to a template's instance, or to a type with no spelling."""
    pointers = [n for n, each in enumerate(answer.parameters) if each.kind == "pointer" and "<" in each.spelling]
    return sum({1 << min(n, 63) for n in pointers})


def _parse(parser: Parser, appendix: str, expressions: Sequence[str]) -> Parsed:
    return parser.parse(_undefine(type_probe.KEYWORDS) + appendix, expressions)


def _has_only_plain_kernels(session: Session) -> bool:
    """Whether the guesses from the source's text cover every kernel."""
    files = [dependencies.read(path) for path, _, digest in session.scan.dependencies(toolkit=False) if digest]
    if not session.scan.is_trackable or None in files:
        return False
    texts = [*session.flags, *session.job.headers.values(), *(file[1].decode("latin-1") for file in files if file)]
    elsewhere = any(kernel_scan.KERNEL_MARK.search(text.replace("\0", "")) for text in texts)
    return not elsewhere and kernel_scan.guess_kernels(session.job.source).is_complete
