"""The reaper, as a private Ray uses it."""

from raypipe.util.reaper import Reaper

__all__ = ["Reaper"]
