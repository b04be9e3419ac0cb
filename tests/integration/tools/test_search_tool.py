import asyncio
import itertools
import os
import random
import time

import pytest

from errands.errors import ConfigError
from errands.tools.search import Search, documents, toolset
from support.toolset_harness import ASYNC_MARKS, call_tool, open_toolset

pytestmark = ASYNC_MARKS
NO_MATCHES = "Nothing found. Try other words."


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "handbook"
    (directory / "policies").mkdir(parents=True)
    (directory / "policies/refunds.md").write_text("# Refunds\n\n## Cards\nIt takes five days.\n\n## Cash\nAt once.\n")
    (directory / "shipping.TXT").write_text("Parcels leave in two days. A lost parcel is refunded.")
    return directory


async def run_search(directory, query, **table):
    async with open_toolset(Search, directory.parent, folder=directory.name, **table) as tools:
        return await call_tool(tools["search"], query=query)


async def test_best_passage_is_ranked_first_with_its_source_and_headings(directory):
    expected = "[policies/refunds.md]\n# Refunds\n## Cards\nIt takes five days."
    assert await run_search(directory, "How long does a card's refund take?", passages=1) == expected


async def test_file_name_is_indexed(directory):
    assert (await run_search(directory, "shipping")).startswith("[shipping.TXT]")


async def test_query_without_matches_returns_a_message(directory):
    assert await run_search(directory, "zebra") == NO_MATCHES


async def test_missing_directory_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match="is not a directory"):
        await run_search(tmp_path / "missing", "x")


async def test_index_follows_created_modified_and_deleted_files(directory):
    async with open_toolset(Search, folder=directory) as tools:
        path = directory / "new.md"
        path.write_text("zebra")
        assert await call_tool(tools["search"], query="zebra") == "[new.md]\nzebra"
        original_stat = path.stat()
        await asyncio.sleep(0.02)
        path.write_text("tiger")
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        assert await call_tool(tools["search"], query="zebra tiger") == "[new.md]\ntiger"
        path.unlink()
        assert await call_tool(tools["search"], query="zebra tiger") == NO_MATCHES


async def test_search_fails_after_the_directory_is_moved(directory):
    async with open_toolset(Search, folder=directory) as tools:
        directory.rename(directory.with_name("moved"))
        with pytest.raises(FileNotFoundError):
            await call_tool(tools["search"], query="parcel")


async def test_large_index_is_refreshed_in_the_background(directory, monkeypatch):
    monkeypatch.setattr(toolset, "MAX_INLINE_REFRESH_FILES", 1)
    async with open_toolset(Search, folder=directory) as tools, asyncio.timeout(10):
        (directory / "new.md").write_text("zebra")
        while await call_tool(tools["search"], query="zebra") == NO_MATCHES:
            await asyncio.sleep(0.05)


@pytest.mark.parametrize(
    ("text", "encoding", "query"),
    [
        *[
            ("The café in Zürich serves crème brûlée for £5.", encoding, "BRULEE")
            for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")
        ],
        ("Возврат денег занимает пять дней.", "cp1251", "возврат"),
        ("返金には五日かかります。", "shift_jis", "返金は何日"),
        ("धनवापसी में पाँच दिन लगते हैं", "utf-8", "धनवापसी"),
    ],
)
async def test_file_encoding_is_detected(directory, text, encoding, query):
    (directory / "saved.txt").write_bytes(f"{text}\r\n".encode(encoding))
    assert await run_search(directory, query) == f"[saved.txt]\n{text}"


async def test_fts5_syntax_in_a_query_is_treated_as_text(directory):
    fragments = [*"\"'*^:(){}+-,\\%\0\n\ud800\u0301\uff02€😀 ", "AND", "OR", "NOT", "NEAR(", "words:", "x" * 5000]
    rng = random.Random(1)
    async with open_toolset(Search, folder=directory) as tools:
        for _ in range(300):
            noise = "".join(rng.choices(fragments, k=rng.randrange(12)))
            assert await call_tool(tools["search"], query=noise)
            assert "shipping.TXT" in await call_tool(tools["search"], query=f"parcel {noise}")


async def test_only_visible_text_files_inside_the_directory_are_indexed(directory, tmp_path):
    outside_directory = tmp_path / "handbook-private"
    outside_directory.mkdir()
    (outside_directory / "secret.md").write_text("zebra")
    (directory / "file.md").symlink_to(outside_directory / "secret.md")
    (directory / "relative.md").symlink_to("../handbook-private/secret.md")
    (directory / "linked").symlink_to(outside_directory)
    (directory / "through.md").symlink_to("linked/secret.md")
    (directory / "loop.md").symlink_to("loop.md")
    (directory / ".hidden.md").write_text("zebra")
    (directory / "picture.txt").write_bytes(b"\x89PNG\r\n\x1a\n zebra " + bytes(range(256)))
    os.mkfifo(directory / "pipe.md")
    (directory / "inside.md").symlink_to("shipping.TXT")
    assert await run_search(directory, "zebra") == NO_MATCHES
    assert "[inside.md]" in await run_search(directory, "parcel")


async def test_passages_are_bounded_and_contain_every_word(tmp_path):
    rng = random.Random(2)
    for _ in range(60):
        separators = rng.sample([" ", " ", ". ", "\n", "\n\n", "\n# ", "\n### ", "\n```\n"], k=3)
        words = [f"w{index}w" for index in range(rng.randrange(900))]
        (tmp_path / "a.md").write_text("".join(word + rng.choice(separators) for word in words))
        passages = documents.read_passages(tmp_path, "a.md")
        assert set(words) <= set(" ".join(passages).replace(".", " ").split())
        assert all(len(passage) < 1.5 * documents.PASSAGE_CHARS for passage in passages)


async def test_ten_thousand_documents_are_searched(tmp_path):
    """With `-s`, this prints the figures that the docs quote."""
    rng = random.Random(3)
    words = [f"word{index}" for index in range(20_000)]
    zipf_weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    for index in range(10_000):
        (tmp_path / f"{index}.md").write_text(" ".join(rng.choices(words, cum_weights=zipf_weights, k=100)))
    start = time.perf_counter()
    async with open_toolset(Search, folder=tmp_path) as tools:
        indexing_seconds, latencies_ms = time.perf_counter() - start, []
        for _ in range(100):
            query = " ".join(rng.choices(words, cum_weights=zipf_weights, k=6))
            start = time.perf_counter()
            assert await call_tool(tools["search"], query=query) != NO_MATCHES
            latencies_ms.append(1000 * (time.perf_counter() - start))
    latencies_ms.sort()
    print(
        f"indexed in {indexing_seconds:.1f} s; "
        f"median {latencies_ms[50]:.1f} ms, 95th percentile {latencies_ms[95]:.1f} ms"
    )
