"""Check a recipe before anything is rented: `raypipe plan`, or `python -m jobs.plan`."""

from typing import Any

from jobs.command import AsJson, Overrides, RecipeSource, exit_status, new_app, print_result
from raypipe.util.errors import InputError

app = new_app()


@app.command()
def plan(recipe: RecipeSource, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Print what each role needs, and check the model, data, hardware and storage. Nothing is started."""
    with exit_status():
        from raypipe.config.loading import load_recipe

        loaded = load_recipe(recipe, overrides or [])

        from actors.runtime.cluster import users_cluster
        from raypipe.commands.plan import make_plan

        result = make_plan(loaded, users_cluster())
        print_result(result, _format_plan(result), as_json)
        if failures := [check["detail"] for check in result["checks"].values() if not check["ok"]]:
            raise InputError("\n".join(failures))


def _format_plan(result: dict[str, Any]) -> str:
    rows = [("role", "workers", "CPUs", "GPUs", "memory", "on each GPU")]
    for role in result["roles"]:
        workers = " to ".join(map(str, sorted({role["workers"], role["max_workers"]})))
        sizes = (_size(role["memory_gb"]), _size(role["gpu_memory_gb"]) if role["gpus"] else "")
        rows.append((role["role"], workers, f"{role['cpus']:g}", f"{role['gpus']:g}", *sizes))
    lines = [
        f"The {result['engine']} engine, on {result['device']}. Each worker's needs; memory is estimated."
    ]
    lines += ["", *("{:<13}{:>8}{:>7}{:>6}{:>10}{:>13}".format(*row).rstrip() for row in rows), ""]
    if result["gpus"]:
        chosen = " ".join(f"{key}={value}" for key, value in result["division"].items())
        lines += [f"GPUs in all: {result['gpus']:g}" + (f", divided as {chosen}" if chosen else ""), ""]
    for name, check in result["checks"].items():
        lines.append(f"{name:<8} ok: {check['detail']}" if check["ok"] else f"{name:<8} FAILED")
    lines += [f"\nWarning: {warning}" for warning in result["warnings"]]
    return "\n".join(lines)


def _size(gigabytes: float | None) -> str:
    return "?" if gigabytes is None else f"{gigabytes:.1f} GB"


if __name__ == "__main__":
    app()
