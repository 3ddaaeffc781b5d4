"""The `raypipe` command."""

from jobs import ask, cache, code, compare, data, export, index, plan, replay, runs, score, serve, train, view
from jobs.command import new_app
from jobs.eval import evaluate

app = new_app("Train LLM agents by reinforcement learning over trees of rollouts, on Ray.")
app.command()(train.train)
app.command()(plan.plan)
app.command("eval")(evaluate)
app.command()(score.score)
app.command()(compare.compare)
app.command()(runs.runs)
app.command()(view.view)
app.command()(export.export)
app.command()(ask.ask)
app.command()(replay.replay)
app.add_typer(data.app, name="data")
app.add_typer(index.app, name="index")
app.add_typer(cache.app, name="cache")
app.add_typer(serve.app, name="serve")
app.add_typer(code.app, name="code")

if __name__ == "__main__":
    app()
