"""All that a plug-in may import. docs/extending.md shows its use."""

from raypipe.agent import Agent
from raypipe.concurrency import together
from raypipe.data.problem import Passage, Problem
from raypipe.errors import Outage
from raypipe.plugins.episode import Episode, Reply
from raypipe.plugins.rehearsal import rehearse
from raypipe.rewards.base import Score
from raypipe.tree import Tree

__all__ = [
    "Agent",
    "Episode",
    "Outage",
    "Passage",
    "Problem",
    "Reply",
    "Score",
    "Tree",
    "rehearse",
    "together",
]
