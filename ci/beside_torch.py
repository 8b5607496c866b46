"""Check that this package's requirements, with each extra, resolve beside each release of torch. It needs uv."""

import subprocess
import sys
import tomllib
from pathlib import Path

# The first release that is built for CUDA 13 on PyPI. Each minor release is checked at its newest patch.
FIRST_MINOR, FIRST_WITH_CUDA_13 = 6, 11
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def resolve(requirements: list[str]) -> subprocess.CompletedProcess[str]:
    command = ["uv", "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate", "--python-version", "3.12"]
    return subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True, check=False)


def pins(result: subprocess.CompletedProcess[str]) -> dict[str, str]:
    return dict(line.split("==") for line in result.stdout.split())


def main() -> int:
    newest, failures = int(pins(resolve(["torch"]))["torch"].split(".")[1]), 0
    for minor in range(FIRST_MINOR, newest + 1):
        for extras in [["cu12"]] if minor < FIRST_WITH_CUDA_13 else [["cu13"], ["cu13", "nvcc"]]:
            ours = [
                *PROJECT["dependencies"],
                *(each for name in extras for each in PROJECT["optional-dependencies"][name]),
            ]
            result = resolve([f"torch==2.{minor}.*", *ours])
            chosen = [f"{name} {pins(result).get(name)}" for name in ("torch", "cuda-bindings")]
            outcome = result.stderr.strip()[-400:] if result.returncode else ", ".join(chosen)
            print(f"2.{minor} [{','.join(extras)}]: {outcome}")
            failures += bool(result.returncode)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
