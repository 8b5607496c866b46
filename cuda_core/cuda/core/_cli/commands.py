"""Parse a command line, run the command, and turn any failure into a message."""

import argparse
import os
import sys

from cuda.core._cache import default_cache
from cuda.core._cli import build, info
from cuda.core._compiler.command_line import add_compiler_flags
from cuda.core._display.summaries import as_text, cache_rows


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m cuda.core", description="Check the CUDA set-up, or build a file.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    command("info", "report the driver, devices, compilers and headers, and what is wrong with them")
    compiler = command("compile", "build a file and report its kernels")
    compiler.add_argument("file", help="CUDA C++, or by its suffix PTX (.ptx) or NVVM IR (.ll, .bc)")
    compiler.add_argument("-o", "--output", metavar="FILE", help="write a .cubin, .fatbin, .ptx or .ltoir file")
    compiler.add_argument("-k", "--instance", action="append", default=[], help="a template to compile: 'scale<float>'")
    add_compiler_flags(compiler)
    command("cache", "show or clear the cache of compiled programs").add_argument(
        "action", nargs="?", choices=["show", "clear"], default="show", help="by default, show"
    )

    arguments = parser.parse_args(argv)
    try:
        status = {"info": info.run, "compile": build.run, "cache": _cache}[arguments.command](arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would complain.
        return 141
    except Exception as error:
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print(f"error: {message.rstrip()}", file=sys.stderr)
        return 1
    return status


def _cache(arguments: argparse.Namespace) -> int:
    if arguments.action == "clear":
        before = default_cache.usage()[0]
        default_cache.clear()
        print(f"Removed {before - default_cache.usage()[0]} of {before} entries.")
    print(as_text("Cache", cache_rows()))
    if problem := info.cache_problem():
        raise RuntimeError(problem)
    return 0
