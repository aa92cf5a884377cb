"""Finding what the command line points at: `file.py:name`, `package.module:name`, or a saved model."""

import importlib
import importlib.util
import inspect
import sys
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from worldgauge import adapters, zoo
from worldgauge.errors import ModelError, WorldgaugeError

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="file.py:name or package.module:name (a model, or a function that makes one), a folder from "
        "`worldgauge train`, or sheeprl:RUN_DIR.",
    ),
]
Env = Annotated[
    str | None,
    typer.Option(metavar="ID", help="A Gymnasium id, or file.py:function that makes an environment."),
]
Data = Annotated[Path | None, typer.Option(metavar="PATH", help="Recorded episodes.")]
Seed = Annotated[int, typer.Option(help="Decides everything that is random.")]

SHEEPRL = "sheeprl:"


def names_an_object(target: str) -> bool:
    """As opposed to a path, which may hold a colon too."""
    return ":" in Path(target).name and not Path(target).exists()


def load_object(target: str) -> Any:
    place, _, name = target.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise WorldgaugeError(f"{target!r} names no object. Write it as file.py:name or package.module:name.")
    module = _module(place, Path.cwd())
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if key[0] != "_" and not inspect.ismodule(value)]
        raise WorldgaugeError(
            f"{place} has no {name!r}. It has: {', '.join(own[-20:]) or 'nothing'}."
        ) from None


def load_model_and_env(target: str, env: str | None, has_data: bool) -> tuple[Any, Any]:
    """A saved model brings its own environment, for where neither one nor data is given."""
    if target.startswith(SHEEPRL):
        model = adapters.from_sheeprl(target.removeprefix(SHEEPRL), load_env(env))
        if has_data and model.hidden_changes:
            print(
                f"Warning: this run's environment {' and '.join(model.hidden_changes)}. The numbers are right only "
                "if the episodes are made that way too, as by wg.collect(model.env).",
                file=sys.stderr,
            )
        return model, model.env if env or not has_data else None
    path = Path(target)
    if names_an_object(target) or path.suffix == ".py":
        return _made(target), load_env(env)
    if not path.exists():
        raise WorldgaugeError(
            f"{target!r} names no object and no folder. Write the model as file.py:name, package.module:name, "
            "a folder from `worldgauge train`, or sheeprl:RUN_DIR."
        )
    if path.suffix == ".ckpt" or any(path.rglob("ckpt_*.ckpt")):
        raise WorldgaugeError(f"{target} looks like a run of sheeprl. Write it as {SHEEPRL}{target}.")
    model = zoo.load(path)
    return model, load_env(env) if env or has_data else model.env


def load_policy(target: str) -> Any:
    """A policy as it is, or what a function of no arguments makes, such as a loaded agent."""
    if target.endswith(".zip"):
        raise WorldgaugeError(
            f"--policy {target} is a saved agent, and opening one runs code. Load it in a file of your own, as "
            f"with agent = PPO.load({target!r}), and give --policy FILE.py:agent."
        )
    found = load_object(target)
    makes = inspect.isclass(found) or (inspect.isfunction(found) and not inspect.signature(found).parameters)
    return _called(found, target, "policy") if makes else found


def load_control(target: str | None) -> Any:
    """A planner's name stays as it is."""
    return load_object(target) if target and ":" in target else target


def _made(target: str) -> Any:
    """A model as it is, or what a class or a function makes when called with no arguments."""
    found = load_object(target)
    if not (inspect.isroutine(found) or inspect.isclass(found) or hasattr(found, "func")):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise WorldgaugeError(
            f"{target} cannot be called to make the model: {error}. Point at a model, such as "
            "wg.from_step(step), or at a function of no arguments that returns one."
        ) from None
    return _called(found, target, "model")


def _called(make: Any, target: str, what: str) -> Any:
    try:
        return make()
    except Exception as error:
        raise ModelError(
            f"{target} raised {type(error).__name__} while making the {what}: {error}"
        ) from error


def load_env(target: str | None) -> Any:
    """Gymnasium has its own `module:Id` form, so only a .py file is ours."""
    return load_object(target) if target and target.rpartition(":")[0].endswith(".py") else target


@cache
def _module(place: str, folder: Path) -> ModuleType:
    """A file runs once, however many options name it. The same name is another file in another `folder`."""
    path = Path(place)
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise WorldgaugeError(f"There is no file {place}. Check the path, which starts from {folder}.")
    # As with `python file.py`, it can import what lies beside it.
    sys.path[:0] = [str(path.parent.resolve())] * is_file + [str(folder)]
    try:
        if not is_file:
            return importlib.import_module(place)
        name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        # Workers get its objects as they are now, instead of running the file again.
        importlib.import_module("cloudpickle").register_pickle_by_value(module)
    except Exception as error:
        raise ModelError(f"Importing {place} raised {type(error).__name__}: {error}") from error
    return module
