"""A stand-in for a GPU: tensors that compute on the CPU, refuse what CUDA refuses, and count what leaves them."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from worldgauge.arrays import to_tensor
from worldgauge.models.heads import map_arrays, read_distribution
from worldgauge.models.protocol import Prediction

GPU = torch.device("cuda", 0)


@dataclass
class Traffic:
    copies: list[int] = field(default_factory=list)
    """The numbers in each copy to the host."""
    predicted: int = 0
    """The numbers in all that an `OnGpu` model gave."""


_traffic = [Traffic()]


class GpuTensor(torch.Tensor):
    device, is_cuda, is_cpu = GPU, True, False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("numpy", "cpu", "tolist"):
            _traffic[-1].copies.append(args[0].numel())
            with torch._C.DisableTorchFunctionSubclass():
                return func(args[0].as_subclass(torch.Tensor).clone(), **kwargs)
        # An index may be on the host.
        operands = (args[0], args[2:]) if name in ("__getitem__", "__setitem__") else (args, kwargs)
        for each in tree_leaves(operands):
            if isinstance(each, torch.Tensor) and not isinstance(each, cls) and each.ndim:
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if "matmul" in name and not args[0].is_floating_point():
            raise RuntimeError("addmm_cuda is not implemented for whole numbers")
        return super().__torch_function__(func, types, args, kwargs)


class _Placing(TorchFunctionMode):
    """Makes a `GpuTensor` of whatever is asked for on the GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not any(map(_is_gpu, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        args = ["cpu" if _is_gpu(each) else each for each in args]
        kwargs = {name: "cpu" if _is_gpu(each) else each for name, each in kwargs.items()}
        with torch._C.DisableTorchFunctionSubclass():
            made = func(*args, **kwargs)
            if isinstance(made, GpuTensor):
                return made
            return (made.clone() if func.__name__ in ("to", "asarray") else made).as_subclass(GpuTensor)


def _is_gpu(value):
    return isinstance(value, torch.device) and value.type == "cuda"


@contextmanager
def pretend_gpu():
    """Gives the `Traffic` of its time."""

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

    _traffic.append(Traffic())
    try:
        with _Placing(), mock.patch.object(torch, "Generator", Generator):
            yield _traffic[-1]
    finally:
        _traffic.pop()


def moved(result):
    """What a model returned, with every array of its prediction on the GPU."""

    def move(array):
        _traffic[-1].predicted += int(np.prod(array.shape))
        return to_tensor(array, GPU)

    if not isinstance(result, Prediction):
        return result[0], moved(result[1])
    return result.map(lambda head: map_arrays(read_distribution(head) or head, move))


class OnGpu:
    """Any model, giving the very same predictions on the GPU."""

    def __init__(self, model):
        self.__wrapped__ = model

    def __getattr__(self, name):
        attribute = getattr(self.__wrapped__, name)
        if name in ("observe", "imagine", "rollout"):
            return lambda *arguments: moved(attribute(*arguments))
        return attribute
