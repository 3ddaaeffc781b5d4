"""JSON values by key, in a SQLite file that outlives a run and that several runs can share."""

import json
import sqlite3
from pathlib import Path
from typing import Any

from raypipe.errors import InputError
from raypipe.formats import check_format

FORMAT = 1


class SqliteCache:
    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            (found,) = self._database.execute("PRAGMA user_version").fetchone()
            check_format({"format": found or FORMAT}, FORMAT, f"The cache {path}")
            self._database.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA user_version = {FORMAT};"
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT NOT NULL)"
            )
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"Cannot use the cache {path}: {error}. Move it, or set RAYPIPE_HOME.") from None

    def get(self, key: str) -> Any:
        row = self._database.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return row and json.loads(row[0])

    def put(self, key: str, value: Any) -> None:
        self._database.execute("REPLACE INTO entries VALUES (?, ?)", (key, json.dumps(value)))
