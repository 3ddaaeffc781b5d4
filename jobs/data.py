"""Work on datasets: `raypipe data`, or `python -m jobs.data`."""

from typing import Annotated

import typer

from jobs.command import AsJson, exit_status, new_app, print_result
from raypipe.errors import InputError

app = new_app()


@app.callback()
def data() -> None:
    """Work on datasets."""


@app.command()
def prepare(
    files: Annotated[list[str], typer.Argument(help="SQuAD or HotpotQA files.")],
    out: Annotated[str, typer.Option(help="A new folder for train, validation, test and corpus .jsonl.")],
    test: Annotated[
        list[str] | None, typer.Option(help="A file to use as the test set, in place of --test-share.")
    ] = None,
    test_share: Annotated[float, typer.Option(min=0, max=1, help="Of the articles or questions.")] = 0.3,
    validation_share: Annotated[
        float, typer.Option(min=0, max=1, help="Of the articles or questions.")
    ] = 0.15,
    seed: Annotated[int, typer.Option(help="Decides the split.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Turn SQuAD or HotpotQA files into question files and a corpus."""
    from raypipe.data.files import write_dataset
    from raypipe.data.prepare import prepare as convert
    from raypipe.storage import Folder

    with exit_status():
        dataset, set_aside = convert(files, test or [], test_share, validation_share, seed)
        folder = Folder(out)
        try:
            if taken := [name for name in folder.names() if name.endswith(".jsonl")]:
                raise InputError(f"{out} already holds {taken[0]}. Choose another --out, or remove it.")
            write_dataset(dataset, folder)
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error}") from None
        counts = {split: len(problems) for split, problems in dataset.splits.items()}
        lines = [f"{out}/{split}.jsonl: {count} questions" for split, count in counts.items()]
        lines.append(f"{out}/corpus.jsonl: {len(dataset.corpus)} passages")
        lines += [f"Set aside, {reason}: {count}" for reason, count in set_aside.items()]
        print_result(
            counts | {"passages": len(dataset.corpus), "set_aside": set_aside}, "\n".join(lines), as_json
        )


if __name__ == "__main__":
    app()
