"""The examples of docs/extending.md, as files, with a tiny model in their recipes."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/extending.md"


def write_examples(folder, model_folder):
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", PAGE.read_text(), re.DOTALL):
        model = f"model: {{name: {model_folder}}}\n" if name.endswith(".yaml") else ""
        (folder / name).write_text(text + model)
