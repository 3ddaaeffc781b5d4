"""The `raypipe` command."""

from jobs import data, plan, train
from jobs.command import new_app

app = new_app("Train LLM agents by reinforcement learning over trees of rollouts, on Ray.")
app.command()(train.train)
app.command()(plan.plan)
app.add_typer(data.app, name="data")

if __name__ == "__main__":
    app()
