"""What a release pickled or cached loads whole, and what is pickled now names no private module."""

import dataclasses
import pickle
import shutil
from pathlib import Path

import pytest

from cuda import core
from cuda.core import graph, texture, utils
from golden.samples import CACHE_ENTRIES, samples

pytestmark = pytest.mark.extension

FIXTURES = Path(__file__).with_name("fixtures")
PICKLES = sorted(FIXTURES.glob("*/*.pickle"))
CACHES = sorted(FIXTURES.glob("*/program-cache"))


def fields(value):
    """All that a program can read of an options object or a launch configuration."""
    names = [name for name in dir(value) if not name.startswith("_") and not callable(getattr(value, name))]
    return {name: getattr(value, name) for name in names}


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_pickle_loads_with_every_field(path, device):
    loaded, expected = pickle.loads(path.read_bytes()), samples()[path.stem]
    assert type(loaded) is type(expected)
    if isinstance(expected, core.Device):
        assert loaded is expected
    else:
        assert fields(loaded) == fields(expected) != {}


def test_every_public_options_class_has_a_released_pickle():
    exported = [getattr(module, name) for module in (core, graph, texture, utils) for name in module.__all__]
    classes = {each.__name__ for each in exported if isinstance(each, type) and dataclasses.is_dataclass(each)}
    assert classes | {"Device", "LaunchConfig"} <= {path.stem for path in PICKLES}


@pytest.mark.parametrize("name", ["ProgramOptions", "LinkerOptions", "Timing"])
def test_a_new_pickle_names_only_public_modules(name, device):
    data = pickle.dumps(samples()[name])
    assert pickle.loads(data) == samples()[name]
    assert b"cuda.core" in data
    assert b"._" not in data


def test_released_cache_folders_are_read_whole(tmp_path):
    assert CACHES
    for folder in CACHES:
        cache = utils.FileStreamProgramCache(shutil.copytree(folder, tmp_path / folder.parent.name))
        assert len(cache) == len(CACHE_ENTRIES) + 1
        assert {key: cache[key] for key in CACHE_ENTRIES} == CACHE_ENTRIES
        assert core.ObjectCode.from_cubin(cache["code"]).kernel_names == ["scale"]
