import re
from pathlib import Path

import pytest

from support import run_script

pytestmark = [pytest.mark.extension, pytest.mark.fake]


def test_each_parser_reads_or_refuses_seeded_damage():
    from fuzz.targets import TARGETS

    report = run_script(Path(__file__).with_name("run.py"), "--first=0", "--cases=300").stdout
    # A fuzzer whose inputs are all accepted, or all refused, has stopped testing anything.
    assert re.findall(r"(\w+): [1-9]\d* accepted, [1-9]\d* refused", report) == list(TARGETS)
