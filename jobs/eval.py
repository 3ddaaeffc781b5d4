"""Evaluate a model: `raypipe eval`, or `python -m jobs.eval`."""

from typing import Annotated

import typer

from jobs.command import (
    AgentRecipe,
    AsJson,
    Corpus,
    Model,
    exit_status,
    files_and_overrides,
    new_app,
    print_result,
)
from raypipe.util.errors import InputError
from raypipe.util.secrets import redact

app = new_app()


@app.command()
def evaluate(
    model: Model,
    more: Annotated[
        list[str] | None,
        typer.Argument(help="Settings to change, such as llm_judge.model=NAME.", metavar="[KEY=VALUE]..."),
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="Question files, one or more. By default, the recipe's test set.")
    ] = None,
    corpus: Corpus = None,
    recipe: AgentRecipe = None,
    limit: Annotated[int | None, typer.Option(min=1, help="A fixed sample of each file.")] = None,
    out: Annotated[str | None, typer.Option(help="The folder to write. By default, one in evals/.")] = None,
    as_json: AsJson = False,
) -> None:
    """Put questions to an agent, and report its metrics. The same command goes on after a stop.

    With model.endpoint.url=URL and model.endpoint.model=NAME, that model answers in MODEL's place.
    """
    with exit_status():
        files, overrides = files_and_overrides(more or [])
        if files and not data:
            raise InputError(f"Put --data before {files[0]}, or write it as key=value if it is a setting.")

        from actors.driver.evaluation import run_evaluation
        from raypipe.evaluation.report import report_in_words
        from raypipe.launch.eval_inputs import EvalRequest
        from raypipe.tasks.families import all_metrics

        result = run_evaluation(
            EvalRequest(model, [*(data or []), *files], corpus, recipe, limit, out, overrides)
        )
        lines = [report_in_words(result, all_metrics())]
        if "endpoint" in result:
            lines.append(
                f"{result['endpoint']} answered. Its tokens are counted by the tokenizer of {redact(model)}, "
                "without hidden reasoning or text that was cut off. They are not what is billed."
            )
        print_result(result, "\n".join([*lines, f"Predictions: {result['predictions']}"]), as_json)


if __name__ == "__main__":
    app()
