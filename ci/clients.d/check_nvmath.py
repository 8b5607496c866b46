"""nvmath-python's FFT and matrix product on the GPU, for NumPy, CuPy and torch inputs, against NumPy."""

import cupy
import numpy as np
import nvmath
import pytest
import torch

from cuda.core import Device

# How to hand a NumPy array to each library, and how to get one back.
LIBRARIES = {
    "numpy": (np.asarray, np.asarray),
    "cupy": (cupy.asarray, cupy.asnumpy),
    "torch": (lambda array: torch.from_numpy(array).cuda(), lambda tensor: tensor.cpu().numpy()),
    "torch-host": (torch.from_numpy, lambda tensor: tensor.numpy()),
}

pytestmark = pytest.mark.parametrize(("give", "take"), LIBRARIES.values(), ids=LIBRARIES)


def sample(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def test_fft(give, take):
    signal = sample(32, 64) + 1j * sample(64, 32).T
    result = nvmath.fft.fft(give(signal), execution="cuda")
    assert type(result) is type(give(signal))
    np.testing.assert_allclose(take(result), np.fft.fftn(signal), atol=1e-9)


def test_real_fft_of_a_strided_array(give, take):
    signal = sample(16, 256)
    result = nvmath.fft.rfft(give(signal)[::2], axes=[1], execution="cuda")
    np.testing.assert_allclose(take(result), np.fft.rfft(signal[::2]), atol=1e-9)


def test_matmul(give, take):
    a, b = sample(96, 64), sample(48, 64)
    result = nvmath.linalg.advanced.matmul(give(a), give(b).T)
    assert type(result) is type(give(a))
    np.testing.assert_allclose(take(result), a @ b.T, atol=1e-9)


def test_planned_matmul_with_new_operands(give, take):
    a, b, c = sample(96, 64), sample(64, 48), sample(64, 96).T.copy()
    with nvmath.linalg.advanced.Matmul(give(a), give(b)) as product:
        product.plan()
        first = product.execute()
        product.reset_operands(a=give(c), b=give(b))
        second = product.execute()
    Device().sync()
    np.testing.assert_allclose(take(first), a @ b, atol=1e-9)
    np.testing.assert_allclose(take(second), c @ b, atol=1e-9)
