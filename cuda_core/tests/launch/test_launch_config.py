import weakref

import numpy as np
import pytest

from cuda.core import LaunchConfig


def test_defaults_and_repr():
    assert repr(LaunchConfig(grid=2, block=(3, 4))) == (
        "LaunchConfig(grid=(2, 1, 1), cluster=None, block=(3, 4, 1), shmem_size=0, is_cooperative=False, "
        "programmatic_stream_serialization=False, cluster_scheduling_policy_preference=None, priority=0)"
    )


def test_positional_order(device):
    config = LaunchConfig((1, 2, 3), 2, (4,), 5, True, True, "SPREAD", -1)
    assert (config.grid, config.cluster, config.block, config.shmem_size) == ((1, 2, 3), (2, 1, 1), (4, 1, 1), 5)
    assert config.is_cooperative is config.programmatic_stream_serialization is True
    assert (config.cluster_scheduling_policy_preference, config.priority) == ("SPREAD", -1)


CHANGES = {
    "grid": (2, 1, 1),
    "cluster": (2, 1, 1),
    "block": (1, 1, 2),
    "shmem_size": 8,
    "is_cooperative": True,
    "programmatic_stream_serialization": True,
    "cluster_scheduling_policy_preference": "LOAD_BALANCING",
    "priority": -1,
}


@pytest.mark.parametrize("field", CHANGES)
def test_every_field_is_mutable_and_counts_for_equality(device, field):
    config, made = LaunchConfig(grid=1, block=1), LaunchConfig(**{"grid": 1, "block": 1, field: CHANGES[field]})
    assert config != made
    setattr(config, field, CHANGES[field])
    assert getattr(config, field) == CHANGES[field]
    assert config == made
    assert hash(config) == hash(made)
    assert weakref.ref(config)() is config


@pytest.mark.parametrize("field", ["grid", "cluster", "block"])
@pytest.mark.parametrize("value", [0, -1, (1, 0), (1, 1, 1, 1), 1.0, (1, 2.5), "1"])
def test_a_bad_dimension_is_refused_by_name(device, field, value):
    with pytest.raises(ValueError, match=field):
        LaunchConfig(**{"grid": 1, "block": 1, field: value})


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"grid": None}, ValueError),
        ({"block": None}, ValueError),
        ({"shmem_size": "much"}, TypeError),
        ({"priority": "high"}, TypeError),
        ({"priority": 5}, ValueError),
        ({"cluster_scheduling_policy_preference": "NEAREST"}, ValueError),
    ],
)
def test_other_bad_fields_are_refused(device, fields, error):
    with pytest.raises(error):
        LaunchConfig(**{"grid": 1, "block": 1, **fields})


@pytest.mark.extension
def test_numpy_integers_are_dimensions():
    assert LaunchConfig(grid=np.int64(2), block=(np.uint8(3), 4)) == LaunchConfig(grid=2, block=(3, 4))


@pytest.mark.extension
def test_assignment_pads_and_checks_as_the_constructor_does():
    config = LaunchConfig(grid=1, block=1)
    config.grid, config.block = 4, (2, 3)
    for field, value in (("grid", (5, 0)), ("block", None), ("shmem_size", -1)):
        with pytest.raises((ValueError, OverflowError)):
            setattr(config, field, value)
    assert config == LaunchConfig(grid=4, block=(2, 3))


def test_shmem_size_may_be_a_whole_float():
    assert LaunchConfig(grid=1, block=1, shmem_size=1024 / 4).shmem_size == 256
