"""Results on disk, so that an experiment goes on where it was stopped."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from fmgnn_fast.app.data.dataset import DataError

_VERSION = 1


class Journal:
    """JSON values by key. SQLite keeps an entry whole or not at all, however the process ends."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        [(version,)] = self._execute("PRAGMA user_version")
        if version > _VERSION:
            raise DataError(f"{path} was written by a later release of fmgnn-fast")
        if not version:
            self._execute(f"PRAGMA user_version = {_VERSION}")
        self._execute("CREATE TABLE IF NOT EXISTS runs (key TEXT PRIMARY KEY, value TEXT)")

    def get(self, key: str) -> Any:
        rows = self._execute("SELECT value FROM runs WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else None

    def put(self, key: str, value: Any) -> None:
        self._execute("REPLACE INTO runs VALUES (?, ?)", key, json.dumps(value))

    def _execute(self, statement: str, *values: str) -> list[Any]:
        try:
            with closing(sqlite3.connect(self._path)) as connection, connection:
                return connection.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise DataError(f"cannot use {self._path} as a journal of runs: {error}") from error
