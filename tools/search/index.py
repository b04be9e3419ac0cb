"""A full-text index of a directory, in a temporary SQLite database."""

import re
import sqlite3
import threading
import unicodedata
from pathlib import Path

from errands.tools.search import documents

MAX_QUERY_WORDS = 64

_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")  # Thai, Japanese and Chinese
_WORD = re.compile(r"[^\s\x00-/:-@\[-`{-\x7f\u2010-\u2027\ud800-\udfff]+")  # No punctuation, so no FTS5 syntax.


class SearchIndex:
    """Thread-safe. A refresh does not block searches."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: dict[str, tuple[documents.FileVersion, range]] = {}
        self._passage_count = self._next_row_id = 0
        self._is_closed = False
        self._refresh_lock, self._connection_lock = threading.Lock(), threading.Lock()
        self._connection = sqlite3.connect("", check_same_thread=False)
        self._connection.execute(
            "CREATE VIRTUAL TABLE passages USING fts5"
            "(words, source UNINDEXED, text UNINDEXED, tokenize = 'porter unicode61 remove_diacritics 2')"
        )

    def __len__(self) -> int:
        return len(self._files)

    def close(self) -> None:
        with self._connection_lock:
            self._is_closed = True
            self._connection.close()

    def refresh_documents(self) -> None:
        """Index new and modified files, and remove deleted ones."""
        with self._refresh_lock:
            current_versions = dict(documents.find_documents(self._directory))
            stale_names = [name for name, (version, _) in self._files.items() if current_versions.get(name) != version]
            for name in dict.fromkeys([*stale_names, *sorted(current_versions.keys() - self._files.keys())]):
                passages = documents.read_passages(self._directory, name) if name in current_versions else []
                with self._connection_lock:
                    if self._is_closed:
                        return
                    self._replace_document(name, current_versions.get(name), passages)

    def _replace_document(self, name: str, version: documents.FileVersion | None, passages: list[str]) -> None:
        if name in self._files:
            _, old_row_ids = self._files.pop(name)
            self._connection.executemany("DELETE FROM passages WHERE rowid = ?", zip(old_row_ids))
            self._passage_count -= len(old_row_ids)
        if version:
            row_ids = range(self._next_row_id, self._next_row_id + len(passages))
            source = name.encode(errors="replace").decode()
            title = source.rpartition(".")[0]
            self._connection.executemany(
                "INSERT INTO passages (rowid, words, source, text) VALUES (?, ?, ?, ?)",
                [
                    (row_id, _separate_characters(f"{title} {text}"), source, text)
                    for row_id, text in zip(row_ids, passages, strict=True)
                ],
            )
            self._files[name] = version, row_ids
            self._next_row_id = row_ids.stop
            self._passage_count += len(row_ids)

    def find_passages(self, query: str, limit: int) -> list[tuple[str, str]]:
        """Return the source and text of the `limit` passages that best match any word of `query`."""
        words = [f'"{word}"' for word in dict.fromkeys(_WORD.findall(_separate_characters(query[:10_000]).lower()))][
            :MAX_QUERY_WORDS
        ]
        if not words:
            return []
        with self._connection_lock:
            # BM25 gives no weight to a word that occurs in half of the passages, but would still score every match.
            stop_word_threshold = max(1_000, self._passage_count // 2)
            match_counts = {word: self._count_matches(word, stop_word_threshold) for word in words}
            selective_words = [word for word in words if 0 < match_counts[word] < stop_word_threshold]
            return self._connection.execute(
                "SELECT source, text FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?",
                (" OR ".join(selective_words or words), limit),
            ).fetchall()

    def _count_matches(self, word: str, limit: int) -> int:
        query = "SELECT count(*) FROM (SELECT 1 FROM passages WHERE passages MATCH ? LIMIT ?)"
        return int(self._connection.execute(query, (word, limit)).fetchone()[0])


def _separate_characters(text: str) -> str:
    """Make each character a token in scripts that are written without spaces."""
    return _UNSPACED_SCRIPT.sub(r" \g<0> ", unicodedata.normalize("NFKC", text))
