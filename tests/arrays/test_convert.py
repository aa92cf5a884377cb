import numpy as np
import pytest

from worldgauge.arrays import as_array, is_jax, is_tensor, to_numpy, together


def test_numpy_passes_through():
    array = np.arange(3)
    assert to_numpy(array) is array
    assert not is_tensor(array)
    assert not is_jax(array)


def test_tensors_of_any_kind():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([1.5, 3e30], dtype=torch.bfloat16, requires_grad=True)
    assert is_tensor(tensor)
    assert to_numpy(tensor).dtype == np.float32
    assert to_numpy(tensor) == pytest.approx([1.5, 3e30], rel=0.01)
    assert to_numpy(torch.tensor([255], dtype=torch.uint8)).dtype == np.uint8


def test_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")
    array = jnp.array([1.5], jnp.bfloat16)
    assert is_jax(array)
    assert (to_numpy(array).dtype, to_numpy(array)[0]) == (np.float32, 1.5)


def test_numpy_follows_a_tensor():
    torch = pytest.importorskip("torch")
    moved, tensor = together(np.arange(3.0)[::-1], torch.zeros(3, dtype=torch.float16))
    assert moved.dtype == tensor.dtype == torch.float32
    assert moved.tolist() == [2, 1, 0]


def test_masked_values_become_nan():
    np.testing.assert_equal(as_array(np.ma.array([1, 2], mask=[False, True]), "x"), [1, np.nan])
