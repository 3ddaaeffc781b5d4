"""The examples of docs/extending.md, as files."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/extending.md"


def write_examples(folder):
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", PAGE.read_text(), re.DOTALL):
        (folder / name).write_text(text)
