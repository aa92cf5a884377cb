"""What a PyTorch model needs around its calls. Nothing here imports PyTorch unless the user already has."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

DEEPEST = 4
MOST_ITEMS = 100
"""A longer list is data, and no ensemble."""


def _layers(model: Any) -> Iterator[Any]:
    """The model, and what each of our wrappers around it holds."""
    while model is not None:
        yield model
        model = getattr(model, "__self__", None) or getattr(model, "__wrapped__", None)


def input_converter(model: Any) -> Callable[[np.ndarray], Any]:
    """Gives a module its inputs as tensors on its device, floats in its own precision. Others get NumPy."""
    torch = sys.modules.get("torch")
    module = torch and next((layer for layer in _layers(model) if isinstance(layer, torch.nn.Module)), None)
    if torch is None or module is None:
        return lambda array: array
    tensors = list(chain(module.parameters(), module.buffers()))
    device = tensors[0].device if tensors else None
    floats = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)

    def convert(array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array)
        return tensor.to(device=device, dtype=floats if tensor.is_floating_point() else None)

    return convert


def modules(model: Any) -> list[Any]:
    """The modules that a model is or holds: an adapter that is no module itself usually has one as an attribute."""
    torch = sys.modules.get("torch")
    held = (part for layer in _layers(model) for part in (layer, *getattr(layer, "__dict__", {}).values()))
    return [part for part in held if torch and isinstance(part, torch.nn.Module)]


def weight_count(model: Any) -> int:
    return sum(
        weight.numel() for weight in {each for module in modules(model) for each in module.parameters()}
    )


def _reached(model: Any, module_type: type) -> list[Any]:
    """The modules that a model may call: also through a closure, a global, a list or another object."""
    level = list(_layers(model))
    seen: dict[int, Any] = {}
    for _ in range(DEEPEST):
        fresh = {id(part): part for part in level if id(part) not in seen}
        seen |= fresh
        level = [
            part for each in fresh.values() if not isinstance(each, module_type) for part in _parts(each)
        ]
    seen |= {id(part): part for part in level}
    return [part for part in seen.values() if isinstance(part, module_type)]


def _parts(value: Any) -> list[Any]:
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that is not set yet
            used = inspect.getclosurevars(value)
            return [*used.nonlocals.values(), *used.globals.values(), *(value.__defaults__ or ())]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return [] if len(value) > MOST_ITEMS else list(value.values() if isinstance(value, dict) else value)
    if inspect.ismodule(value) or isinstance(value, type):
        return []
    return list(getattr(value, "__dict__", {}).values())


@contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """Run in eval mode without gradients, then leave the modules and the generators as they were found."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    roots = _reached(model, torch.nn.Module)
    modes = [(module, module.training) for root in roots for module in root.modules()]
    root_modes = [(root, root.training) for root in roots]
    distribution = torch.distributions.Distribution
    validated = distribution._validate_args
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        for root in roots:
            root.eval()
        # Validation raises on NaN, and a rollout that diverges must be counted instead.
        distribution.set_default_validate_args(False)
        with torch.no_grad(), torch.random.fork_rng(devices), _one_numpy_thread() if roots else nullcontext():
            yield
    finally:
        distribution.set_default_validate_args(validated)
        # An override of `train` may do more than set the flag, as LoRA's does.
        for root, training in root_modes:
            root.train(training)
        for module, training in modes:
            module.training = training


def _one_numpy_thread() -> Any:
    """NumPy's BLAS threads spin after each of our small products, and would take the cores from PyTorch's."""
    from threadpoolctl import ThreadpoolController

    pools = ThreadpoolController()
    own = [
        pool["filepath"]
        for pool in pools.info()
        if pool["user_api"] == "blas" and "numpy" in pool["filepath"]
    ]
    return pools.select(filepath=own).limit(limits=1)


def seed(value: int) -> None:
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(value)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(value)


def generator_state() -> bytes:
    torch = sys.modules.get("torch")
    return torch.get_rng_state().numpy().tobytes() if torch else b""
