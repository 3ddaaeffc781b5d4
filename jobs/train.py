"""Train an agent: `raypipe train`, or `python -m jobs.train`."""

from jobs.command import AsJson, Overrides, RecipeSource, exit_status, new_app, print_result

app = new_app()


@app.command()
def train(recipe: RecipeSource, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train an agent by reinforcement learning, or go on with the run in run.dir."""
    with exit_status():
        # Imported late, so that --help and a misspelt key are answered at once.
        from raypipe.config.loading import load_recipe

        loaded = load_recipe(recipe, overrides or [])

        from actors.driver.run import run_recipe
        from raypipe.commands.closing import closing_words

        summary = run_recipe(loaded)
        print_result(summary, closing_words(summary, loaded, recipe, overrides or []), as_json)


if __name__ == "__main__":
    app()
