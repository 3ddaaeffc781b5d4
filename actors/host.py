"""A process for blocking calls. Unlike a thread of the driver, it can be ended at any moment."""

from collections.abc import Callable
from typing import Any


class Host:
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)
