"""Work on programs: `raypipe code`, or `python -m jobs.code`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jobs.command import AsJson, Overrides, RecipeSource, exit_status, new_app, print_result
from raypipe.util.errors import InputError

app = new_app("Grade programs, and fit a reward model.")

_MAX_LISTED = 20


@app.command()
def grade(
    problems: Annotated[str, typer.Argument(help="HumanEval(+), MBPP(+), APPS or plain problems.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Settings, such as sandbox.cpu_s=4.", metavar="[KEY=VALUE]...")
    ] = None,
    samples: Annotated[str | None, typer.Option(help="JSON lines of task_id and completion.")] = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="Grade the problems' own solutions.")
    ] = False,
    buggy: Annotated[bool, typer.Option("--buggy", help="Grade the problems' own buggy programs.")] = False,
    split: Annotated[
        Literal["train", "validation", "test"] | None, typer.Option(help="Of a file with all of MBPP's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run programs against their tests, in the sandbox."""
    with exit_status():
        if (samples is not None) + reference + buggy != 1:
            raise InputError("Give one of --samples FILE, --reference and --buggy.")
        import asyncio

        from raypipe.commands.grade import grade_samples, read_samples
        from raypipe.config.loading import make_settings
        from raypipe.config.recipe import GradeSettings
        from raypipe.reporting.display import counting
        from raypipe.services.sandbox.choice import check_sandbox
        from raypipe.tasks.code.files import read_code_problems

        sandbox = make_settings(GradeSettings, {}, overrides or []).sandbox
        read, kind = read_code_problems(problems, "", split), "reference" if reference else "buggy"
        if samples is not None:
            programs = read_samples(samples, read)
        elif not (programs := [(each, code) for each in read if (code := getattr(each.spec, kind))]):
            field = "solution" if reference else "buggy"
            raise InputError(
                f"No problem in {problems} has a {kind} program. Name its column, as in FILE#{field}=COLUMN."
            )
        check_sandbox(sandbox)
        with counting("Grading", len(programs)) as advance:
            report = asyncio.run(grade_samples(programs, sandbox, advance))
        report["without_program"] = len(read) - len({problem.id for problem, _ in programs})
        print_result(report, _format_report(report), as_json)


@app.command()
def fit_reward(
    recipe: RecipeSource,
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    overrides: Overrides = None,
    base: Annotated[str | None, typer.Option(help="The model to fit. By default, the recipe's.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="Programs to sample for each problem.")] = 8,
    limit: Annotated[
        int | None, typer.Option(min=10, help="A fixed sample of the training problems.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="At most.")] = 3,
    lr: Annotated[float, typer.Option(min=0)] = 5e-5,
    as_json: AsJson = False,
) -> None:
    """Sample programs, label them by running them, and fit a model that estimates their quality."""
    with exit_status():
        from raypipe.config.loading import load_recipe

        loaded = load_recipe(recipe, overrides or [])

        from raypipe.commands.fit_reward import make_reward_model
        from raypipe.services.reward_model.fitting import FitSettings

        settings = FitSettings(base or loaded.model.name, epochs, lr, loaded.model.device, loaded.run.seed)
        with redirect_stdout(sys.stderr):
            result = make_reward_model(loaded, settings, out, samples, limit)
        text = f"Pearson {result['pearson']:.3f}, on {result['programs']['test']} held-out programs."
        print_result(result, f"{text}\nTrain with it: reward.kind=learned reward.model={out}", as_json)


def _format_report(report: dict[str, Any]) -> str:
    from raypipe.evaluation.tables import lay_out_table

    failed = [each for each in report["results"] if not each["passed"]]
    rows = [
        [
            str(each["task_id"]),
            _describe_failure(each),
        ]
        for each in failed[:_MAX_LISTED]
    ]
    lines = [lay_out_table(rows)] if rows else []
    if len(failed) > _MAX_LISTED:
        lines.append(f"and {len(failed) - _MAX_LISTED} more: see --json")
    lines.append(f"{report['passed']} of {report['n']} programs pass, on {report['problems']} problems.")
    lines += [f"pass@{k} {rate:.3f}" for k, rate in report["pass_at_k"].items()]
    if report["unscored"]:
        lines.append(f"{report['unscored']} more are unscored, and in no metric.")
    if report["unfit"]:
        lines.append(f"{report['unfit']} problems are unfit: no program for them is scored.")
    if report["without_program"]:
        lines.append(f"{report['without_program']} more problems have no program.")
    return "\n".join(lines)


def _describe_failure(result: dict[str, Any]) -> str:
    if "unscored" not in result:
        return result["failure"][:90]
    return f"{'unfit' if result['unfit'] else 'unscored'}: {result['unscored']}"


if __name__ == "__main__":
    app()
