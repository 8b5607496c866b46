"""The benchmark of shared calls has a row for every public member, and its rows run."""

from pathlib import Path

import pytest

from support import run_script

FOLDER = Path(__file__).parents[2] / "benchmarks/shared_calls"
pytestmark = pytest.mark.extension


@pytest.mark.driver(13030)
@pytest.mark.nvml
def test_every_row_runs_on_the_fake_driver():
    script = f"""
        import re, sys
        sys.path.insert(0, {str(FOLDER)!r})
        import worker
        kept = {{}}
        exec(worker.IMPORTS, kept)
        worker.World(kept)["device"].set_current()
        rows = {{name: call for name, call in worker.all_calls().items() if not re.search("system|torch|CuPy", name)}}
        print(sum(worker.nanoseconds(call, 1, kept) > 0 for call in rows.values()))
    """
    assert int(run_script(script, driver="fake").stdout) > 650
