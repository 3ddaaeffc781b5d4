"""An environment with episodes of ten turns, for `end_to_end`: each turn asks which number is larger."""

import copy
import random

from raypipe.plugins import Problem, Reply

TURNS = 10


class Comparisons:
    def reset(self, problem: Problem, seed: int) -> str:
        rng = random.Random(seed)
        self.pairs = [rng.sample(range(10), 2) for _ in range(TURNS)]
        return self._question()

    def step(self, action: str) -> Reply:
        reward = (str(max(self.pairs.pop())) in action) / TURNS
        return Reply(self._question(), reward=reward) if self.pairs else Reply(reward=reward, done=True)

    def fork(self) -> "Comparisons":
        return copy.deepcopy(self)

    def _question(self) -> str:
        return "Larger: {} or {}?".format(*self.pairs[-1])
