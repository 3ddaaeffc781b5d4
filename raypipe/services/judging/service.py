"""The LLM judge, as a service. It has one replica, so its limit on calls holds for the whole cluster."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from raypipe.config.roles import LlmJudgeConfig, ModelConfig
from raypipe.models.memory import LIGHT_PROCESS_BYTES, Memory, model_size, on_device
from raypipe.services.base import Call, Resources, Service
from raypipe.services.judging.endpoint import EndpointJudge
from raypipe.services.judging.judge import LlmJudge, check_judge, judge_identity

_MAX_REQUESTS = 4096  # Cached verdicts need not wait behind those that the limit holds back.
# Why an endpoint's last trial got no verdict. `check` and `warnings` are called on different objects.
_trial_failures: dict[tuple[str | None, str], str | None] = {}


class JudgeService(Service):
    """Says whether an answer is right. It is called with a Case, and raises Unscored if it cannot tell."""

    name, topic = "LLM judge", "judge"

    def __init__(self, config: LlmJudgeConfig) -> None:
        self._config = config

    def check(self) -> str:
        config = self._config
        check_judge(config)
        if not config.url:
            return f"{config.model}, run locally"
        with ThreadPoolExecutor(1) as thread:  # The caller's thread may be running an event loop.
            failure = thread.submit(asyncio.run, self._trial()).result()
        _trial_failures[config.url, config.model] = failure
        outcome = "gave no verdict on" if failure else "judged"
        return f"{config.model} at {config.url}, which {outcome} a trial case"

    def warnings(self) -> list[str]:
        # It is no error: the endpoint may be starting, or be reachable only from the cluster.
        failure = _trial_failures.get((self._config.url, self._config.model))
        return [f"On a trial case, {failure}. Check llm_judge.url and llm_judge.model."] if failure else []

    async def _trial(self) -> str | None:
        judge = EndpointJudge(self._config)
        try:
            return await judge.trial()
        finally:
            await judge.close()

    def start(self) -> Call:
        self._judge = LlmJudge(self._config)
        return self._judge.verdict

    async def close(self) -> None:
        await self._judge.close()

    def identity(self) -> dict[str, str]:
        return {"judge": judge_identity(self._config)}

    def resources(self) -> Resources:
        if self._config.url:
            return Resources(_MAX_REQUESTS)
        return Resources(_MAX_REQUESTS, "generator", device=self._config.device)

    def memory(self) -> Memory:
        config = self._config
        if config.url:
            return Memory(LIGHT_PROCESS_BYTES)
        # Imported late, since they import torch.
        from raypipe.models.shapes import kv_elements_per_token
        from raypipe.services.judging.local import CACHE_TOKENS

        model = model_size(ModelConfig(name=config.model, device=config.device))
        cache = CACHE_TOKENS * kv_elements_per_token(model.config)
        return on_device(config.device, (model.parameters + cache) * model.element_bytes)
