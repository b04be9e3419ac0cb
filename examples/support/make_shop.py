"""Recreate shop.db from shop.sql."""

import sqlite3
from contextlib import closing
from pathlib import Path

directory = Path(__file__).parent
(directory / "shop.db").unlink(missing_ok=True)
with closing(sqlite3.connect(directory / "shop.db")) as connection:
    connection.executescript((directory / "shop.sql").read_text())
