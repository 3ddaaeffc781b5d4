"""BM25, through bm25s."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import bm25s
import numpy as np


class Bm25Ranker:
    def build(self, texts: Iterable[str], folder: Path) -> None:
        index = bm25s.BM25()
        index.index(_words(list(texts)), show_progress=False)
        index.save(folder, show_progress=False)

    def load(self, folder: Path) -> None:
        self._index = bm25s.BM25.load(folder, mmap=True, show_progress=False)

    def rank(self, queries: Sequence[str], k: int) -> list[list[tuple[int, float]]]:
        return [self._best(words, k) for words in _words(list(queries))]

    def _best(self, words: list[str], k: int) -> list[tuple[int, float]]:
        if not words:
            return []
        scores = self._index.get_scores(words)
        rows = np.flatnonzero(scores > 0)  # A passage that shares no word with the query is no hit.
        if len(rows) > k:
            rows = rows[scores[rows] >= np.partition(scores[rows], -k)[-k]]
        return [(int(row), float(scores[row])) for row in rows[np.argsort(-scores[rows], kind="stable")[:k]]]


def _words(texts: list[str]) -> list[list[str]]:
    return bm25s.tokenize(texts, token_pattern=r"\w+", stopwords="en", return_ids=False, show_progress=False)
