"""The keys that say which problems are trained and evaluated on."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from raypipe.config.section import Files, Section, Share

MAX_REPAIRS = 10
MAX_SEEDS = 1_000_000
Split = Literal["validation", "test"]


class WorldConfig(Section):
    # two questions each; 20% of people are for test and 10% for validation
    people: int = Field(600, ge=20, le=20_000)
    towns: int = Field(120, ge=2, le=5_000)  # the towns that they are born in
    withheld: Share = 0.0  # the share of people who are asked about but left out of the corpus
    hops: int = Field(2, ge=1, le=3)  # the most searches that a question needs
    distractors: int = Field(0, ge=0, le=5)  # passages about each subject that answer nothing
    seed: NonNegativeInt = 0  # decides the names and the facts
    # the share of the warm start's demonstrations that search first; the others answer at once
    search_share: float = Field(1.0, ge=0, le=1)


class FunctionsConfig(Section):
    # problems for each of 240 templates, of which 25% are for test and 10% for validation
    each: int = Field(4, ge=1, le=100)
    seed: NonNegativeInt = 0  # decides the problems


class SeedsConfig(Section):
    train: int = Field(10_000, ge=1, le=MAX_SEEDS)  # seeds to train on, from 2,000,000 up
    validation: int = Field(100, ge=0, le=MAX_SEEDS)  # seeds for validation, from 1,000,000 up
    test: int = Field(200, ge=0, le=MAX_SEEDS)  # seeds for the test, from 0 up


class DataConfig(Section):
    """See docs/recipes.md#files for the layouts, and docs/code.md#problems for those of code."""

    train: Files = []  # the problems to train on
    validation: Files = []  # those that choose the best checkpoint and BAPO's stage
    test: Files = []  # those that are only reported on
    corpus: str | None = None  # the passages to search: a file or a folder
    world: WorldConfig | None = None  # the sample world, used when `data.train` is not set
    functions: FunctionsConfig | None = None  # generated code problems, used when `data.train` is not set
    seeds: SeedsConfig | None = None  # the problems of a stateful environment that is given no files
    validation_share: Share = 0.05  # held out of `data.train` when `data.validation` is not set
    # passes over the problems, after which the run ends early; if null, no limit
    epochs: PositiveInt | None = None

    @property
    def has_problems(self) -> bool:
        return bool(self.world or self.functions or self.seeds or self.train or self.test)


class EvalConfig(Section):
    """A question gets one greedy answer. See docs/code.md#evaluation for programs."""

    every: PositiveInt = 20  # steps between evaluations; there is always one at step 0 and at the end
    validation_every: PositiveInt | None = None  # the same for validation alone; if null, `every`
    splits: list[Split] = ["validation", "test"]  # those that are evaluated
    # in training, the size of a fixed sample of each split; if null, all. `raypipe eval` takes `--limit`
    limit: PositiveInt | None = None
    validation_limit: PositiveInt | None = None  # a lower limit for validation alone
    # questions at once in each generator, beside its training groups; if null, `generator.max_groups`
    concurrency: PositiveInt | None = None
    reward: bool = True  # whether evaluations also compute the reward; see docs/evaluation.md#the-reward
    samples: PositiveInt = 10  # for code: programs for each problem
    temperature: NonNegativeFloat = 0.6  # for code: what they are sampled at
    # for code: the most repairs of a program that fails a shown test
    repairs: int = Field(2, ge=0, le=MAX_REPAIRS)

    def period(self, split: str) -> int:
        """Return the number of steps between evaluations of a split."""
        return self.validation_every if split == "validation" and self.validation_every else self.every

    def limit_of(self, split: str) -> int | None:
        limits = [self.limit, self.validation_limit if split == "validation" else None]
        return min(filter(None, limits), default=None)

    def due(self, step: int) -> list[Split]:
        """Return the splits to evaluate at this step."""
        return [split for split in dict.fromkeys(self.splits) if step % self.period(split) == 0]
