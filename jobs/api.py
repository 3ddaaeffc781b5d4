"""Training from Python. docs/extending.md shows its use."""

import sys
import sysconfig
from typing import Any

from raypipe.config.loading import load_recipe
from raypipe.tasks.user_code.loading import FROM_PYTHON, METHODS
from raypipe.util.errors import InputError, RunError

__all__ = ["InputError", "RunError", "train"]


def train(
    recipe: str,
    *overrides: str,
    tool: Any = None,
    reward: Any = None,
    env: Any = None,
    expansion: Any = None,
    advantage: Any = None,
    loss: Any = None,
) -> dict[str, Any]:
    """Train as `raypipe train` does, and return the run's summary.

    `tool`, `reward`, `env`, `expansion`, `advantage` and `loss` each take a plug-in object.
    """
    from actors.driver.run import run_recipe

    given = {"retriever": tool, "reward": reward, "env": env, "expansion": expansion}
    given |= {"advantage": advantage, "loss": loss}
    plugins = {section: plugin for section, plugin in given.items() if plugin is not None}
    sections = [
        f"{section}={{kind: plugin, file: {FROM_PYTHON}, name: {type(plugin).__name__}, options: {{}}}}"
        for section, plugin in plugins.items()
    ]
    loaded = load_recipe(recipe, overrides, sections)
    for section, plugin in plugins.items():
        if isinstance(plugin, type) or not hasattr(plugin, METHODS[section]):
            raise InputError(f"{plugin!r} must be an object with a method `{METHODS[section]}`.")
        getattr(loaded, section)._code = _pickled(plugin)
    return run_recipe(loaded)


def _pickled(plugin: Any) -> bytes:
    """Pickle a plug-in, with its class unless that is installed: the workers may be unable to import it."""
    import cloudpickle

    module = sys.modules[type(plugin).__module__]
    if not (getattr(module, "__file__", None) or "").startswith(sysconfig.get_path("purelib")):
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(plugin)
    except Exception as error:
        raise InputError(f"{type(plugin).__name__} cannot be pickled for the workers: {error}") from None
