"""Hashes that tell whether two runs had the same inputs."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from raypipe.data.problem import Problem
from raypipe.data.sources import files_of, split_mapping
from raypipe.storage import open_bytes


def of_value(value: object, digits: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]


def of_files(locations: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for location in locations:
        with open_bytes(location) as file:
            while block := file.read(1 << 24):
                digest.update(block)
    return digest.hexdigest()


def of_corpus(location: str) -> str:
    """With what else decides its passages: the columns, and the names of a folder's documents."""
    path, mapping = split_mapping(location)
    files = files_of(path)
    names = [] if files == [path] else [file.partition("?")[0].rpartition("/")[2] for file in files]
    return of_value([of_files(files), names, mapping], digits=64)


def of_model(folder: Path) -> str:
    return of_files(map(str, sorted(folder.glob("*.safetensors"))))


def of_problems(problems: Iterable[Problem]) -> str:
    """By what is asked, and not by the names of the files that it came from."""
    return of_value(
        [(each.question, each.answers, each.prompt, each.code and vars(each.code)) for each in problems]
    )
