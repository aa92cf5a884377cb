"""A hash of any setting, also of a function or a module, that is the same in another process."""

import hashlib
import inspect
import re
from dataclasses import fields, is_dataclass
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from worldgauge.arrays import is_tensor, to_numpy
from worldgauge.data.episodes import Episodes
from worldgauge.rollout import torch_support

DEEPEST = 8


def digest(value: Any) -> str:
    return hashlib.sha256(repr(_content(value, DEEPEST)).encode()).hexdigest()


def _content(value: Any, depth: int) -> Any:
    """Plain values, which differ where the code or the numbers in it do."""
    within = partial(_content, depth=depth - 1)
    if not depth:
        return None
    if isinstance(value, Episodes):
        return value.fingerprint()
    if isinstance(value, np.ndarray) or is_tensor(value):
        return hashlib.sha256(to_numpy(value).tobytes()).hexdigest()
    if isinstance(value, dict):
        return [(within(key), within(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [within(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, map(within, value)))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, within(value.co_consts)
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        # A global that is a plain number is a setting. Others are libraries, or logs that change as it runs.
        numbers = {name: item for name, item in used.globals.items() if isinstance(item, int | float | str)}
        return within([value.__code__, value.__defaults__, dict(used.nonlocals), numbers])
    if inspect.ismethod(value):
        return within([value.__func__, value.__self__])
    if isinstance(value, partial):
        return within([value.func, value.args, value.keywords])
    if is_dataclass(value) and not isinstance(value, type):
        return type(value).__name__, within([getattr(value, field.name) for field in fields(value)])
    if weights := [module.state_dict() for module in torch_support.modules(value)]:
        return within(weights)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
