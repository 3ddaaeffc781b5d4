"""The learner, which trains on packed trees from scored groups or from demonstrations."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from raypipe.config.method import AnyLossConfig, LossConfig, WarmStartConfig
from raypipe.config.roles import LearnerConfig
from raypipe.learning.loss import PolicyLoss, Tokens, token_losses, weigh
from raypipe.learning.packing import Pack, Path, pack_paths, paths_of
from raypipe.learning.reference import Reference
from raypipe.learning.scorer import Scorer, expected_shortcuts
from raypipe.learning.sequences import EpisodeSums, episode_sums, with_sequences
from raypipe.learning.shortcuts import Shortcuts
from raypipe.learning.zero import ZeroOptimizer
from raypipe.models.architectures import persistent_buffers
from raypipe.protocols.engine import Probe
from raypipe.tree import Group, Node
from raypipe.util.errors import RunError


@dataclass(frozen=True)
class _Update:
    """The input of one optimizer update."""

    packs: list[Pack]  # this rank's share
    has_signal: bool  # False if the gradient would be zero, in which case only metrics are computed
    is_first: bool = True  # of its step, so that the current weights are the old ones
    # One for each pack. None in a step's first update, and when the ratio is taken against the sampler.
    old_logprobs: list[Annotated[Tensor, "written"]] | None = None
    episodes: int = 0  # on all ranks
    has_stretches: bool = False  # whether an episode has several, which may be in other packs or ranks


class Learner:
    """One data-parallel rank of the learner. Each rank gets the whole batch and computes its own share."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: LearnerConfig,
        loss: AnyLossConfig,
        temperature: float,
        reference: PreTrainedModel | None = None,
        device: str = "cpu",
        plugin: PolicyLoss | None = None,
    ) -> None:
        """Wrap `model` for training. `loss.kl` needs a `reference`, unless the model has a LoRA adapter."""
        self._config = config
        self._loss = loss
        self._plugin = plugin
        self._temperature = temperature
        shortcuts = _shortcuts_of_rank_zero(expected_shortcuts(model, device, config.attention), device)
        self._scorer = Scorer(model, device, config.attention, config.recompute, shortcuts)
        self._reference = Reference(self._scorer, reference, config) if loss.kl else None
        self.optimizer = ZeroOptimizer(self._scorer, config)
        for shortcut, fault in self._scorer.confirm(self._score_as_rank_zero).items():
            print(f"The learner drops its shortcut {shortcut.name}, with which {fault}.", flush=True)

    @property
    def shortcuts(self) -> Shortcuts:
        return self._scorer.shortcuts

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that an engine needs, unsharded. Every rank must exhaust the iterator."""
        yield from self.optimizer.weights()
        if not hasattr(self._scorer.model, "peft_config"):  # Under an adapter, engines load the base model.
            yield from persistent_buffers(self._scorer.model).items()

    @torch.no_grad()
    def probe(self, ids: list[int]) -> Probe:
        """Return the log-probabilities that an engine with the current weights should give these tokens."""
        (pack,) = pack_paths([Path(ids, list(range(1, len(ids))), [], advantage=0.0)], len(ids))
        max_gap = max(Probe.max_gap, 2 * (self._config.max_first_gap or 0))
        return Probe(ids, self.optimizer.forward(pack, 1.0)[0].tolist(), max_gap)

    def warm_start(
        self, episodes: Sequence[list[Node]], config: WarmStartConfig, seed: int
    ) -> Iterator[float]:
        """Fine-tune on the episodes, yielding each update's loss. The result becomes the KL reference."""
        for batch in _warm_start_batches(episodes, config, seed):
            # With an advantage of 1 and no sampler to correct for, the policy gradient is cross-entropy's.
            paths = [path for episode in batch for path in paths_of(episode, advantage=1.0)]
            update = _Update(self._rank_packs(weigh(paths, "token")), has_signal=True)
            if (metrics := self._update(update, LossConfig(), 1.0, config.lr))["nonfinite"]:
                raise RunError("The warm start's gradient is not finite. Lower warm_start.lr.")
            yield metrics["surprisal"]
        self.optimizer.forget_moments()  # The RL loss has gradients of a different scale.
        self.set_reference(self.optimizer.weights())

    def set_reference(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Overwrite the weights of the KL reference, if there is one."""
        if self._reference is not None:
            self._reference.set(weights)

    def step(self, groups: Sequence[Group], lr: float) -> dict[str, float]:
        """Train on groups whose advantages are assigned, and return the step's metrics.

        The batch is split, by whole groups, into at most `updates_per_step` optimizer updates.
        """
        self._take_advantages_of_rank_zero(groups)
        count = min(self._config.updates_per_step, len(groups))
        updates = [self._plan(groups[index::count], is_first=index == 0) for index in range(count)]
        metrics: dict[str, list[float]] = defaultdict(list)
        for update in updates:
            for name, value in self._update(update, self._loss, self._temperature, lr).items():
                metrics[name].append(value)
        counts = ("nonfinite", "updates", "packed_tokens", "path_tokens")
        return {name: sum(values) if name in counts else fmean(values) for name, values in metrics.items()}

    def _take_advantages_of_rank_zero(self, groups: Sequence[Group]) -> None:
        """Make all ranks pack the same paths, even if a plug-in gave them different advantages."""
        paths = [path for group in groups for path in group.kept_paths()]
        values = torch.tensor(list(map(_advantage, paths)), dtype=torch.float64, device=self._scorer.device)
        dist.broadcast(values, 0)
        for path, value in zip(paths, values.tolist(), strict=True):
            path[-1].advantage = value

    def _plan(self, groups: Sequence[Group], is_first: bool) -> _Update:
        """Pack one update's paths. Call before the step's first update, to record the old log-probs."""
        episodes = [path for group in groups for path in group.kept_paths()]
        stretches = [
            replace(path, episode=number)
            for number, nodes in enumerate(episodes)
            for path in paths_of(nodes, _advantage(nodes))
        ]
        loss = self._loss
        paths = weigh(stretches, loss.average, loss.average_length)
        # A plug-in's loss need not vanish with the advantage.
        useful = [
            path for path in paths if path.advantage or loss.kl or loss.entropy or loss.kind == "plugin"
        ]
        # With nothing to learn, one path is still scored, so that every step reports sampler_gap.
        packs = self._rank_packs(useful or paths[:1])
        old = None
        if not is_first and loss.ratio_against == "learner":
            with torch.no_grad():
                old = [self.optimizer.forward(pack, self._temperature)[0] for pack in packs]
        has_stretches = any(path.written_elsewhere for path in useful)
        return _Update(packs, bool(useful), is_first, old, len(episodes), has_stretches)

    def _score_as_rank_zero(self, pack: Pack) -> Annotated[Tensor, "written"]:
        """Return rank 0's log-probabilities on every rank, so that all ranks take the same shortcuts."""
        logprobs = self.optimizer.forward(pack, 1.0)[0]
        dist.broadcast(logprobs, 0)
        return logprobs

    def _rank_packs(self, paths: Sequence[Path]) -> list[Pack]:
        budget, batching = self._config.micro_batch_tokens, self._scorer.shortcuts.batching
        return pack_paths(paths, budget, batching, dist.get_rank(), dist.get_world_size())

    def _update(
        self, update: _Update, config: AnyLossConfig, temperature: float, lr: float
    ) -> dict[str, float]:
        """Accumulate the gradient over the packs, step the optimizer, and return metrics over all ranks."""
        sums: dict[str, Annotated[Tensor, ""]] = defaultdict(
            lambda: torch.zeros((), device=self._scorer.device)
        )
        whole_sums = self._sums_across_packs(update, config, temperature)
        for index, pack in enumerate(update.packs):
            with torch.set_grad_enabled(update.has_signal):
                tokens = self._score(update, index, config, temperature)
                if _reads_sequences(config):
                    own = episode_sums(pack, tokens, update.episodes) if whole_sums is None else whole_sums
                    tokens = with_sequences(pack, tokens, own)
                losses, metrics = token_losses(tokens, config, self._plugin)
            if config.ratio_against == "sampler":  # Only the first update sees the step's starting weights.
                del metrics["sampler_gap"]
                if update.is_first:
                    metrics["sampler_gap"] = (tokens.logprobs.detach() - tokens.sampler_logprobs).abs()
            weights = losses.new_tensor([path.weight for path in pack.paths for _ in path.written])
            loss = losses @ weights
            if update.has_signal:
                self.optimizer.backward(loss)
            for name, values in metrics.items():
                sums[name] += values @ weights
            sums["loss"] += loss.detach()
            sums["weight"] += weights.sum()
            sums["packed_tokens"] += len(pack.tokens)
            sums["path_tokens"] += sum(len(path.tokens) - 1 for path in pack.paths)

        stacked = torch.stack(list(sums.values()))
        dist.all_reduce(stacked)
        totals = dict(zip(sums, stacked.tolist(), strict=True))
        weight = totals.pop("weight")  # Below 1 when paths were skipped; the metrics are means of the rest.
        result = {name: total / weight if name in metrics else total for name, total in totals.items()}
        norm = self.optimizer.step(lr) if update.has_signal else 0.0
        applied = update.has_signal and norm is not None
        return result | {
            "grad_norm": norm or 0.0,
            "nonfinite": float(norm is None),
            "updates": float(applied),
        }

    @torch.no_grad()
    def _sums_across_packs(
        self, update: _Update, config: AnyLossConfig, temperature: float
    ) -> EpisodeSums | None:
        """Return each episode's sums, from an extra forward pass, or None if no pack needs another's."""
        ratios_are_one = update.is_first and config.ratio_against == "learner"
        reads_mismatches = config.importance_level == "sequence" or config.kind == "plugin"
        is_needed = reads_mismatches or (config.kind == "gspo" and not ratios_are_one)
        if not (update.has_stretches and is_needed):
            return None
        policy_only = config.model_copy(update={"kl": 0.0})
        parts = [
            episode_sums(pack, self._score(update, index, policy_only, temperature), update.episodes)
            for index, pack in enumerate(update.packs)
        ]
        sums = torch.stack(parts).sum(dim=0)
        dist.all_reduce(sums)
        return sums

    def _score(self, update: _Update, index: int, config: AnyLossConfig, temperature: float) -> Tokens:
        """Run the model on one of the update's packs, and return the inputs of the loss."""
        pack, reference = update.packs[index], None
        if config.kl and self._reference is not None:
            reference = self._reference.logprobs(pack, temperature)
        train_entropy = config.entropy > 0 or config.kind == "plugin"
        logprobs, entropies = self.optimizer.forward(pack, temperature, train_entropy)
        old = update.old_logprobs[index] if update.old_logprobs else logprobs.detach()
        recorded = [logprob for path in pack.paths for logprob in path.sampler_logprobs]
        sampled = old.new_tensor(recorded) if recorded else old
        if config.ratio_against == "sampler":
            old = sampled  # The weight that corrects for the sampler is then 1.
        advantages = old.new_tensor([path.advantage for path in pack.paths for _ in path.written])
        return Tokens(logprobs, entropies, old, sampled, reference, advantages)


def _warm_start_batches(
    episodes: Sequence[list[Node]], config: WarmStartConfig, seed: int
) -> Iterator[list[list[Node]]]:
    rng, shuffled, size = random.Random(seed), list(episodes), config.batch_size
    count = math.ceil(len(shuffled) / size)
    for _ in range(config.epochs):
        rng.shuffle(shuffled)
        by_turns = sorted(shuffled, key=len)
        for number in range(count):
            yield (
                by_turns[number::count] if config.balanced else shuffled[number * size : (number + 1) * size]
            )


def _shortcuts_of_rank_zero(shortcuts: Shortcuts, device: str) -> Shortcuts:
    """Return rank 0's shortcuts on every rank. Ranks that tried different ones would fall out of step."""
    value = torch.tensor(shortcuts.value, device=device)
    dist.broadcast(value, 0)
    return Shortcuts(int(value))


def _reads_sequences(config: AnyLossConfig) -> bool:
    return config.kind in ("gspo", "plugin") or config.importance_level == "sequence"


def _advantage(path: list[Node]) -> float:
    if path[-1].advantage is None:
        raise ValueError("Assign advantages before training on a group.")
    return path[-1].advantage
