"""What the model is told of the database, and the tool with which it queries it."""

import json
import sqlite3
from contextlib import closing
from typing import Any

SYSTEM = "Answer with one value. Query this table: staff(name, team, city, age, salary)"
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOLS: list[Any] = [{"type": "function", "function": {"name": "sql", "parameters": PARAMETERS}}]


def run_sql(arguments: str) -> str:
    """The model wrote the query, so it can only read, opens no other file, and has a limit on its work."""
    with closing(sqlite3.connect("file:sql/staff.db?mode=ro", uri=True)) as database:
        database.set_authorizer(lambda action, *_: action == sqlite3.SQLITE_ATTACH)
        database.set_progress_handler(lambda: 1, 1_000_000)
        try:
            rows = database.execute(json.loads(arguments)["query"]).fetchmany(3)
        except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
            return f"Error: {error}"
    return "\n".join(", ".join(map(str, row)) for row in rows)[:200] or "No rows"
