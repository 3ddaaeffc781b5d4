"""The sandbox, as a service that grades programs."""

from raypipe.config.sandbox import SandboxConfig
from raypipe.models.memory import Memory
from raypipe.services.base import Call, Service
from raypipe.services.grading.grader import Grader
from raypipe.services.sandbox.choice import check_sandbox, start_sandbox


class GradingService(Service):
    """Runs a program against its tests. It is called with a CodeSpec and a program, and returns a Verdict."""

    name, topic, tool = "sandbox", "sandbox", "sandbox"

    def __init__(self, config: SandboxConfig, attempts: int) -> None:
        self._config, self._attempts = config, attempts

    def check(self) -> str:
        return check_sandbox(self._config)

    def start(self) -> Call:
        self._sandbox = start_sandbox(self._config)
        return Grader(self._sandbox, self._attempts).grade

    async def close(self) -> None:
        await self._sandbox.close()

    def cpus(self) -> int:
        return self._config.cpus

    def memory(self) -> Memory:
        return Memory(self._config.cpus * (self._config.memory_mb << 20))
