"""The keys that say where programs run, and within which limits."""

import os
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from raypipe.config.section import Files, Section, Url


class SandboxConfig(Section):
    """See docs/code.md#the-sandbox for what it guarantees."""

    # isolated on this machine; sent to SandboxFusion; or only limited, with all your rights
    kind: Literal["local", "fusion", "unsafe"] = "local"
    url: Url | None = None  # the SandboxFusion service, for `fusion` alone
    cpu_s: PositiveInt = 10  # a program's processor time; with its sleep, it gets three times that
    memory_mb: int = Field(1024, ge=128, le=1 << 20)  # a program's memory
    file_mb: int = Field(16, ge=1, le=1024)  # the most that a program prints, and that it writes to files
    packages: Files = []  # the installed packages that programs and tests may import, such as [numpy]
    # programs at once in each tool; if null, the cores, or 32 for `fusion`
    concurrency: PositiveInt | None = None

    @property
    def wall_s(self) -> int:
        """Return the limit on the processor time and the sleep of a program together."""
        return 3 * self.cpu_s

    @property
    def slots(self) -> int:
        """Return how many programs each tool runs at once."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.concurrency or (32 if self.kind == "fusion" else cores)

    @property
    def cpus(self) -> int:
        """Return the cores that each tool's programs use on its own node."""
        return 0 if self.kind == "fusion" else self.slots

    @model_validator(mode="after")
    def _has_its_address(self) -> Self:
        if (self.kind == "fusion") != (self.url is not None):
            raise ValueError("sandbox.kind=fusion and sandbox.url go together")
        return self
