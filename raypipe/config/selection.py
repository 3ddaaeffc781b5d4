"""The keys that choose which problems are sampled and trained."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from raypipe.config.section import Section


class AllConfig(Section):
    kind: Literal["all"] = "all"  # every problem, in each epoch


class BeliefsConfig(Section):
    # those that are likely to give mixed rewards; see docs/methods.md#choosing-problems
    kind: Literal["beliefs"] = "beliefs"
    # `[low, high]`: a problem is sampled if a success rate that is drawn from its belief lies in this range
    band: tuple[float, float] = (0.02, 0.6)
    floor: float = Field(0.1, ge=0.01, le=1)  # the chance that a problem is sampled whatever its belief
    pilot: NonNegativeInt = 2  # chains with which a problem is tried the first time; 0 is the whole group
    decay: float = Field(0.5, ge=0, le=1)  # how much a problem's earlier results count beside its newest

    @model_validator(mode="after")
    def _can_select(self) -> Self:
        if not 0 <= self.band[0] < self.band[1] <= 1:
            raise ValueError("band must be [low, high] with 0 <= low < high <= 1")
        return self


class DynamicConfig(Section):
    # DAPO's dynamic sampling: a group whose rewards are all equal is replaced by the next problem's
    kind: Literal["dynamic"] = "dynamic"
    # the most batches that are sampled for one step; the last is trained whatever its rewards are
    max_batches: PositiveInt = 10


SelectionConfig = AllConfig | BeliefsConfig | DynamicConfig
