"""BAPO's stage: exploration, until validation stops improving, and then the plateau for good."""

from dataclasses import dataclass

from raypipe.config.recipe import Recipe


@dataclass
class Stage:
    patience: int
    redraws: int
    period: int  # steps between validations
    best: float | None = None
    stalls: int = 0
    validated_step: int = 0
    first_plateau_step: int | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> "Stage | None":
        config = recipe.boundary
        if config is None or not config.stage_modulator:
            return None
        return cls(config.patience, config.redraws, recipe.eval.period("validation"))

    def observe(self, step: int, score: float, next_open_step: int) -> None:
        """The mean correctness after `step`. Batches before `next_open_step` are past changing."""
        if step <= self.validated_step or self.first_plateau_step is not None:
            return
        self.validated_step = step
        if self.best is None or score > self.best:
            self.best, self.stalls = score, 0
        else:
            self.stalls += 1
        if self.stalls >= self.patience:
            self.first_plateau_step = max(step + 1, next_open_step)

    def is_plateau(self, step: int) -> bool:
        return self.first_plateau_step is not None and step >= self.first_plateau_step

    def awaits(self, step: int) -> bool:
        """Whether a validation that could end exploration is due by `step`, and is not in yet."""
        return self.first_plateau_step is None and self.validated_step + self.period <= step
