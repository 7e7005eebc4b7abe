"""How much memory DuckDB may take in one of several processes.

It keeps all of a text file that it has read, until it meets its limit, which is most of the
machine's memory. So the limit starts low, and rises with the ids and whenever a query needs more.
"""

import duckdb
import psutil

from fmgnn_fast.app.processes import ranks

_LEAST_BYTES, _BYTES_OF_A_THREAD = 140 * 10**6, 64 * 10**6  # a few of the reader's buffers
_BYTES_OF_AN_ID = 80  # besides its text, in its table and in the hash tables of two joins
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def share_the_machine(database: duckdb.DuckDBPyConnection) -> None:
    if ranks.count() > 1:
        threads = max(int(_setting(database, "threads")) // ranks.on_this_machine(), 1)
        database.execute(f"SET threads = {threads}")
        _set_limit(database, _LEAST_BYTES + threads * _BYTES_OF_A_THREAD)


def make_for_ids(database: duckdb.DuckDBPyConnection, count: int, text_bytes: int) -> None:
    if ranks.count() > 1:
        _set_limit(database, _limit(database) + count * _BYTES_OF_AN_ID + 2 * text_bytes)


def made_after(database: duckdb.DuckDBPyConnection, error: Exception) -> bool:
    """Doubles the limit if this error is that it was met, and says whether to try again."""
    if ranks.count() == 1 or "Out of Memory Error" not in str(error):
        return False
    limit = _limit(database)
    _set_limit(database, 2 * limit)
    return limit < psutil.virtual_memory().total / ranks.on_this_machine()


def _limit(database: duckdb.DuckDBPyConnection) -> int:
    amount, unit = _setting(database, "memory_limit").split()
    return int(float(amount) * _UNITS[unit])


def _set_limit(database: duckdb.DuckDBPyConnection, size: int) -> None:
    database.execute(f"SET memory_limit = '{size} bytes'")


def _setting(database: duckdb.DuckDBPyConnection, name: str) -> str:
    return str(database.execute(f"SELECT current_setting('{name}')").fetchall()[0][0])
