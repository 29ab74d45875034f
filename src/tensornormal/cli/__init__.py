"""The `tensornormal` command."""

from .group import main

__all__ = ["main"]
