"""The `raypipe` command."""

from jobs import code, compare, data, plan, score, train
from jobs.command import new_app
from jobs.eval import evaluate

app = new_app("Train LLM agents by reinforcement learning over trees of rollouts, on Ray.")
app.command()(train.train)
app.command()(plan.plan)
app.command("eval")(evaluate)
app.command()(score.score)
app.command()(compare.compare)
app.add_typer(data.app, name="data")
app.add_typer(code.app, name="code")

if __name__ == "__main__":
    app()
