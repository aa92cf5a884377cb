"""Small reference models that train on a laptop: `train` makes one, and `load` opens a saved one.

This package imports without PyTorch. To add a model, write the module that `MODULES` names for it (a file or
a package), with three things in it:

    @dataclass(frozen=True)
    class Config(config.Config):                    # config.py: typed settings, checked for you
        hidden: int = 64
        steps: int = 2000
        presets: ClassVar = {"tiny": {"steps": 5, "episodes": 2}, "default": {}, "long": {"steps": 20_000}}

    class Model(ReferenceModel):                    # model.py: a torch module that follows the protocol
        def __init__(self, config: Config, spec: Spec) -> None:     # these two alone decide every shape
            super().__init__(config, spec)
            self.encoder = Encoder(self.observations, config.hidden)            # networks.py
            self.decoder = Decoder(config.hidden, self.observations)

        def observe(self, state, action, obs, rng):
            flat = self.observations.flatten(obs)   # coding.py: any layout to one normalised vector
            action = self.actions.encode(action)    # one-hot, or from -1 to 1; None stays None
            return state, Prediction(obs=self.observations.restore(self.decoder(...)))

        def imagine(self, state, action, rng): ...

    def train(run: Run) -> Model:                   # run.py: the environment, the data, the seed, progress
        model, replay = run.start(Model)            # the given data, or `episodes` of random play

        def loss():
            windows = replay.sample(run.rng, batch=32, length=16)               # replay.py
            return windows.mean(...)                # over the steps that exist

        run.optimise("Dynamics", model.parameters(), loss, steps=run.config.steps, checkpoints=model)
        replay.add(run.collect(5, policy=...))      # or the episodes of `planning.play(model, run.env, ...)`
        return model

`train` seeds PyTorch's generator and restores it, picks the device, and saves the result. Draw from PyTorch's
generator or from `run.rng`, and from no other. What a checkpoint keeps is the model's `state_dict`. A setting
that is added later needs a default under which older checkpoints mean what they did.
"""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from worldgauge.errors import WorldgaugeError

if TYPE_CHECKING:
    from worldgauge.data.episodes import Episodes
    from worldgauge.zoo.model import ReferenceModel

__all__ = ["load", "train"]

MODULES = {"ensemble": "ensemble", "rssm": "rssm", "mdn-rnn": "mdn_rnn", "jepa": "jepa", "muzero": "muzero"}
"""Each model's name, and its module. A checkpoint can lead to no other import."""


def train(
    name: str,
    env: str | Callable[[], Any] | None = None,
    data: "Episodes | str | os.PathLike[str] | None" = None,
    *,
    out: str | os.PathLike[str] | None = None,
    preset: str = "default",
    seed: int = 0,
    progress: bool | None = None,
    **settings: Any,
) -> "ReferenceModel":
    """Train a reference model, on a GPU where there is one.

    Args:
        name: "ensemble", "rssm", "mdn-rnn", "jepa" or "muzero".
        env: a Gymnasium id, or a function that makes an environment.
        data: recorded episodes, or the path of a file of them. With `env` too, they replace the random play.
        out: a folder to save the model in. It must not hold another run.
        preset: "tiny" (seconds, for tests), "default", "long", or another that the model has.
        seed: decides the episodes, the first weights and every draw.
        progress: whether to show progress bars. By default, only in a terminal.
        settings: replace those of the preset.
    """
    module = family(name)
    config = module.Config.of(preset, settings)
    from worldgauge.zoo.run import execute

    return execute(name, module, config, env, data, None if out is None else Path(out), seed, progress)


def load(folder: str | os.PathLike[str]) -> "ReferenceModel":
    """Open what `train` saved. The model has its `name`, its `config`, and its `env` (an id, or None)."""
    require("torch", "safetensors")
    from worldgauge.zoo import checkpoint

    return checkpoint.load(Path(folder).expanduser())


def family(name: str) -> ModuleType:
    """The module that holds a model's `Config`, `Model` and `train`."""
    if not isinstance(name, str) or name not in MODULES:
        raise WorldgaugeError(f"There is no reference model {name!r}. Choose from: {', '.join(MODULES)}.")
    require("torch", "safetensors")
    return importlib.import_module(f"{__name__}.{MODULES[name]}")


def require(*packages: str) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise WorldgaugeError(
                f"The reference models need {package}. Run: pip install 'worldgauge[zoo]'"
            ) from error
