"""From an experiment's text to the functions, episodes and settings that it names."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from worldgauge.checks import suite
from worldgauge.data.episodes import Episodes
from worldgauge.data.loading import load_episodes
from worldgauge.envs.making import env_factory
from worldgauge.errors import ModelError, WorldgaugeError
from worldgauge.evaluation.arguments import as_episodes
from worldgauge.evaluation.playing import play_for
from worldgauge.studies.experiments.plan import ARMS, SETTINGS, Experiment

Arm = Callable[[int], Any]


class Setup:
    """Everything is found before the first model is trained, so that a slip costs no time."""

    def __init__(
        self, plan: Experiment, folder: Path, arms: Mapping[str, Arm | None], extra: Mapping[str, Any]
    ) -> None:
        self._folder, self._modules = folder, dict[str, ModuleType]()
        self.inputs: dict[str, str] = {}
        """Hashes of what the runs depend on beyond the plan."""
        suite.require_known("setting", list(extra), SETTINGS)
        given = [*extra, *(name for name in ARMS if arms[name] is not None)]
        if twice := [name for name in given if name in plan.evaluate or name in plan.arms]:
            raise WorldgaugeError(
                f"The experiment already gives {twice[0]}. Leave it out there, or in the call."
            )
        self.arms = {name: self._arm(name, arms[name], plan.arms.get(name)) for name in ARMS}
        written = plan.content["evaluate"]
        self.settings = {name: self._setting(name, value) for name, value in written.items()} | dict(extra)
        self.settings.setdefault("checks", _checks_for(plan))
        suite.choose(self.settings["checks"])
        for name, value in extra.items():
            if isinstance(value, str | int | float) and name not in ("workers", "progress", "data", "train"):
                self.inputs[name] = repr(value)
        for name in ("data", "train"):
            if self.settings.get(name) is not None:
                self.settings[name] = as_episodes(name, self.settings[name])
                self.inputs[name] = self.settings[name].fingerprint()
        if self.settings.get("env") is not None:
            env_factory(self.settings["env"])
        elif self.settings.get("data") is None:
            raise WorldgaugeError("There is nothing to evaluate on. Give env or data under [evaluate].")

    def episodes(self, seed: int) -> Episodes:
        """The recorded ones, or those that this seed plays."""
        recorded = self.settings.get("data")
        return play_for(self.settings["env"], self.settings, seed) if recorded is None else recorded

    def _arm(self, name: str, function: Arm | None, target: str | None) -> Arm:
        if function is None and target is None:
            raise WorldgaugeError(f'There is no {name} arm. Under [arms], write {name} = "file.py:function".')
        arm = self._object(target) if target is not None else function
        try:
            inspect.signature(arm).bind(0)  # type: ignore[arg-type]
        except TypeError:
            raise WorldgaugeError(
                f"The {name} arm must be a function that takes a seed and returns a model."
            ) from None
        with suppress(OSError, TypeError):  # typed at a prompt, or not a plain function
            self.inputs[name] = hashlib.sha256(inspect.getsource(arm).encode()).hexdigest()  # type: ignore[arg-type]
        return arm  # type: ignore[return-value]

    def _setting(self, name: str, value: Any) -> Any:
        if name in ("data", "train"):
            options = dict(value) if isinstance(value, dict) else {"path": value}
            suite.require_known(
                f"key in {name} called", list(options), list(inspect.signature(load_episodes).parameters)
            )
            if not isinstance(options.get("path"), str):
                raise WorldgaugeError(
                    f"{name} names no file. Give a path, or a table with a path and its columns."
                )
            return load_episodes(self._folder / Path(options.pop("path")).expanduser(), **options)
        # Gymnasium has its own `module:Id` form, so for an environment only a .py file is ours.
        mark = ".py:" if name == "env" else ":"
        return self._object(value) if isinstance(value, str) and mark in value else value

    def _object(self, target: str) -> Any:
        place, _, name = target.rpartition(":")
        if not place:
            raise WorldgaugeError(
                f"{target!r} names no object. Write it as file.py:name or package.module:name."
            )
        if place not in self._modules:
            self._modules[place] = self._import(place)
        try:
            return reduce(getattr, name.split("."), self._modules[place])
        except AttributeError:
            raise WorldgaugeError(f"{place} has no {name!r}. Check the name.") from None

    def _import(self, place: str) -> ModuleType:
        file = self._folder / place
        if file.suffix == ".py" and not file.is_file():
            raise WorldgaugeError(f"There is no file {file}. Paths start from the experiment's folder.")
        # As with `python file.py`, it can import what lies beside it.
        beside = str((file.parent if file.suffix == ".py" else self._folder).resolve())
        sys.path[:0] = [beside] * (beside not in sys.path)
        try:
            if file.suffix != ".py":
                return importlib.import_module(place)
            code = file.read_bytes()
            self.inputs[place] = hashlib.sha256(code).hexdigest()
            name = file.stem if file.stem not in sys.modules else f"{file.stem}_{len(sys.modules)}"
            sys.modules[name] = module = ModuleType(name)
            module.__file__ = str(file)
            exec(compile(code, file, "exec"), vars(module))  # the very bytes that were hashed
            importlib.import_module("cloudpickle").register_pickle_by_value(module)  # for workers
        except Exception as error:
            raise ModelError(f"Importing {place} raised {type(error).__name__}: {error}") from error
        return module


def _checks_for(plan: Experiment) -> list[str]:
    """The first check that gives each watched measure."""
    return [
        next(name for name, check in suite.CHECKS.items() if watch.measure in check.meanings)
        for watch in plan.watched
    ]
