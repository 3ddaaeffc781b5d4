"""Renders a page's content as one HTML file that needs no network."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment

from raypipe.util.errors import InputError
from raypipe.util.storage import Folder

_ASSETS = Path(__file__).with_name("assets")
_EXPLORER = ("layout", "tree", "viewport", "turns", "node", "filters", "explorer")
_SCRIPTS = ("dom", "address", "summary", "charts", *_EXPLORER, "answers", "page")
_MARK = b'<meta name="generator" content="raypipe">'


def render(page: dict[str, Any]) -> str:
    """Return the page as HTML.

    The content is embedded as JSON. Our scripts insert it only as text, and the content security policy lets
    no other script run.
    """
    scripts = [
        (files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
        "".join(_asset(f"{name}.js") for name in _SCRIPTS),
    ]
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    finite = json.loads(json.dumps(page), parse_constant=lambda _: None)
    content = json.dumps(finite, separators=(",", ":")).replace("<", "\\u003c")
    template = Environment(autoescape=True).from_string(_asset("page.html"))
    style = _asset("page.css") + _asset("explorer.css")
    return template.render(style=style, scripts=scripts, hashes=hashes, content=content)


def write_page(page: dict[str, Any], path: Path) -> None:
    """Write the page to `path`. Refuse to overwrite a file that is not an earlier page."""
    try:
        if path.exists() and path.stat().st_size:
            with path.open("rb") as earlier:
                if _MARK not in earlier.read(200):
                    raise InputError(f"{path} exists, and raypipe did not write it. Choose another --out.")
        Folder(str(path.parent)).write(path.name, render(page).encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")
