"""The options that say how to read episodes, for every command that takes them."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from worldgauge.data.episodes import Episodes


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(
        flag, metavar=metavar, help=text, show_default=False, rich_help_panel="Reading episodes"
    )


Format = Annotated[
    str | None, _option("--format", "NAME", "The file's format, where its content fits more than one.")
]
Obs = Annotated[
    list[str] | None,
    _option("--obs", "COLUMNS", "The observation's columns or arrays: x,v or the option repeated."),
]
Action = Annotated[list[str] | None, _option("--action", "COLUMNS", "The action's columns or arrays.")]
Reward = Annotated[str | None, _option("--reward", "COLUMN", "The reward's column.")]
EpisodeColumn = Annotated[
    str | None, _option("--episode", "COLUMN", "The column that names each row's episode.")
]
First = Annotated[str | None, _option("--first", "COLUMN", "The column that flags an episode's first row.")]
Terminated = Annotated[
    str | None,
    _option("--terminated", "COLUMN", "The column that flags a true termination, not a time limit."),
]
Angles = Annotated[
    list[str] | None,
    _option("--angles", "COLUMNS", "The elements that are angles in radians and wrap, by name or index."),
]
OpenLoop = Annotated[bool, _option("--open-loop", None, "The actions did not react to the observations.")]


_NAMES = ("format", "obs", "action", "reward", "episode", "first", "terminated", "angles", "open_loop")


def among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The options above out of a command's `locals()`, as `load_data` takes them."""
    return {name: arguments[name] for name in _NAMES if name in arguments}


def load_data(
    path: Path | str,
    *,
    format: str | None = None,
    obs: list[str] | None = None,
    action: list[str] | None = None,
    reward: str | None = None,
    episode: str | None = None,
    first: str | None = None,
    terminated: str | None = None,
    angles: list[str] | None = None,
    open_loop: bool = False,
) -> "Episodes":
    """Call `load_episodes` with the values of the options above."""
    from worldgauge.data.loading import load_episodes

    return load_episodes(
        path,
        format=format,
        obs=listed(obs),
        action=listed(action),
        reward=reward,
        episode=episode,
        first=first,
        terminated=terminated,
        angles=elements(angles),
        open_loop=open_loop or None,
    )


def listed(values: list[str] | None) -> list[str]:
    """The names in an option that may be repeated, or hold several with commas between them."""
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def elements(values: list[str] | None) -> list[int | str] | None:
    """The indices and names in `--angles`."""
    return [int(name) if name.isdecimal() else name for name in listed(values)] or None
