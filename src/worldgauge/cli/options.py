"""Declaring an option, and reading one that lists names."""

from typing import Any

import typer


def option(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, show_default=False)


def listed(values: list[str] | None) -> list[str]:
    """The names in an option that may be repeated, or hold several with commas between them."""
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]
