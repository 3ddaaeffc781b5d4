"""Build and try indexes: `raypipe index`, or `python -m jobs.index`."""

from typing import TYPE_CHECKING, Annotated

import typer

from jobs.command import AsJson, Overrides, exit_status, new_app, print_result, printable, say
from raypipe.util.errors import InputError

if TYPE_CHECKING:
    from raypipe.config.search import IndexConfig
    from raypipe.services.retrieval.index import Index

app = new_app("Build and try indexes.")

IndexFolder = Annotated[str, typer.Argument(help="A folder that `raypipe index build` made.", metavar="DIR")]


@app.command()
def build(
    corpus: Annotated[str, typer.Argument(help="A file, a glob or a folder of documents.")],
    folder: Annotated[str, typer.Argument(help="Where to keep it.", metavar="DIR")],
    overrides: Overrides = None,
    workers: Annotated[
        int, typer.Option(min=0, help="Ray workers to encode on. With 0, no Ray is started.")
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Build an index: BM25, or with retriever.kind=dense, FAISS. The same command goes on after a stop."""
    with exit_status():
        from actors.driver.indexing import build_on

        manifest = build_on(workers, corpus, folder, _config({}, overrides), say)
        text = f"{manifest['passages']:,} passages are indexed. Use it with retriever.index={folder}"
        print_result(manifest, text + f" retriever.kind={manifest['kind']}", as_json)


@app.command()
def search(
    folder: IndexFolder,
    query: str,
    overrides: Overrides = None,
    k: Annotated[int, typer.Option("-k", min=1, max=1000, help="How many passages.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show what an index finds for a query."""
    with exit_status():
        from raypipe.data.records import whole_characters

        (found,) = open_built(folder, overrides)[0].search([whole_characters(query)], k)
        hits = [vars(hit.passage) | {"score": hit.score} for hit in found]
        lines = [f"{hit['score']:.3f}  [{hit['id']}] {hit['title']}\n{hit['text']}\n" for hit in hits]
        print_result({"hits": hits}, printable("\n".join(lines)) or "Nothing was found.", as_json)


@app.command()
def recall(
    folder: IndexFolder,
    questions: Annotated[str, typer.Argument(help="A question file.")],
    overrides: Overrides = None,
    k: Annotated[
        list[int] | None, typer.Option("-k", min=1, max=1000, help="By default 1, 3, 5 and 10.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="A fixed sample of the questions.")] = None,
    as_json: AsJson = False,
) -> None:
    """Report how often the first k passages found for a question hold its answer."""
    with exit_status():
        from raypipe.commands.recall import RecallSettings, answer_recall
        from raypipe.config.loading import make_settings
        from raypipe.data.splits import at_most
        from raypipe.reporting.display import counting
        from raypipe.services.retrieval.manifest import settings_of
        from raypipe.tasks.answers.task import QuestionReader
        from raypipe.util.storage import expand

        matching = make_settings(
            RecallSettings, {"retriever": settings_of(expand(folder))}, overrides or []
        ).matching
        problems = at_most(QuestionReader(matching).read_all([questions]), limit)
        index, _ = open_built(folder, [each for each in overrides or [] if not each.startswith("matching=")])
        with counting("Searching", len(problems)) as advance:
            result = answer_recall(index, problems, k or (1, 3, 5, 10), advance, matching)
        lines = [f"recall@{depth:<4} {share:.3f}" for depth, share in result["recall_at_k"].items()]
        print_result(result, "\n".join([f"{result['n']} questions", *lines]), as_json)


def open_built(
    folder: str, overrides: list[str] | None, preload: bool = False
) -> tuple["Index", "IndexConfig"]:
    """Open a built index, and return it with its settings, to which the overrides are applied."""
    from raypipe.services.retrieval.index import open_index
    from raypipe.services.retrieval.manifest import settings_of
    from raypipe.services.retrieval.outdated import built_warnings
    from raypipe.util.storage import expand, home

    config = _config(settings_of(expand(folder)), overrides)
    index = open_index(None, config.model_copy(update={"index": folder}), home(), preload)
    for warning in built_warnings(expand(folder), None, config):
        say(f"Warning: {warning}")
    return index, config


def _config(values: dict[str, object], overrides: list[str] | None) -> "IndexConfig":
    from raypipe.config.loading import make_settings
    from raypipe.config.search import IndexConfig, SearchSettings

    config = make_settings(SearchSettings, {"retriever": values}, overrides or []).retriever
    if not isinstance(config, IndexConfig):
        raise InputError(f"An index is bm25 or dense, and retriever.kind is {config.kind}.")
    return config


if __name__ == "__main__":
    app()
