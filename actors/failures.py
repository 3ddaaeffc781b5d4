"""Finding the original cause inside the errors that Ray wraps around it."""

from raypipe.errors import InputError, RunError


def explained_cause(error: BaseException) -> InputError | RunError | None:
    """The error of ours that started it, if one did. Its message needs no traceback."""
    wrapped = [getattr(error, "cause", None), *getattr(error, "worker_failures", {}).values()]
    wrapped.append(getattr(error, "_base_exc", None))  # Ray Train's wrapper for a worker's exception.
    for inner in wrapped:
        if isinstance(inner, BaseException) and (cause := explained_cause(inner)):
            return cause
    return error if isinstance(error, InputError | RunError) else None
