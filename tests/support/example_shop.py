"""A copy of examples/support with its database."""

import runpy
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path


def copy_example(parent_directory):
    directory = shutil.copytree(Path(__file__).parents[2] / "examples/support", parent_directory / "support")
    runpy.run_path(f"{directory}/make_shop.py")
    return directory


def list_refunds(example_directory):
    with closing(sqlite3.connect(example_directory / "shop.db")) as connection:
        return connection.execute("SELECT * FROM refunds").fetchall()
