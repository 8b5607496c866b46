"""No call of the public interface, however wrong, crashes, hangs or hands the driver a stale handle."""

import signal
from pathlib import Path

import pytest

from support import run_script

pytestmark = [pytest.mark.fake, pytest.mark.extension, pytest.mark.driver(13000), pytest.mark.nvml]
SWEEP = Path(__file__).with_name("sweep.py")
# A device that has every feature, and a cache that is quick to evict.
ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 10, "HANDLE_TYPE_FABRIC_SUPPORTED": 1, "L2_CACHE_SIZE": 4096}
MAX_CRASHES = 10


def sweep(folder, script=SWEEP):
    """The problems. After a crash, a new process goes on with the next member."""
    problems, start = [], 0
    environment = {"PYTHONSAFEPATH": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_PERTURB_": "165"}
    for _ in range(MAX_CRASHES):
        result = run_script(
            script, str(folder), str(start), check=False, timeout=500, attributes=ATTRIBUTES, env=environment
        )
        problems += result.stdout.splitlines()
        if result.returncode >= 0:
            assert (result.returncode, result.stderr[-6:]) == (0, "calls\n"), result.stderr[-2000:]
            break
        index, case = (folder / "progress").read_text().strip().split(" ", 1)
        problems.append(f"{case}: {signal.Signals(-result.returncode).name}")
        start = int(index) + 1
    return problems


@pytest.mark.timeout(600)
def test_every_wrong_call_gives_an_exception_or_a_result(tmp_path):
    problems = sweep(tmp_path)
    assert not problems, "\n".join(problems[:100])


def test_the_sweep_notices_planted_faults(tmp_path):
    planted = """
        import ctypes, sys
        from pathlib import Path
        from cuda import core
        from misuse import sweep
        core.Host.planted_crash = lambda self, size: size is None and ctypes.string_at(1)
        core.Host.planted_parameter = lambda self, novelty: None
        core.Host.planted_rounding = lambda self, size: int(size / 1)
        sweep.main(Path(sys.argv[1]), sys.argv[2], "planted")
    """
    assert sweep(tmp_path, planted) == [
        "Host.planted_crash of host size=None: SIGSEGV",
        "Host.planted_parameter: is not reached: LookupError('samples.py has no row for novelty')",
        "Host.planted_rounding size=1.5: is taken for an integer",
    ]
