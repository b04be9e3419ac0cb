import json

import pytest
from PIL import Image

from errands.errors import ToolError
from errands.toolkit.attachment import Attachment
from errands.tools.mcp import Mcp
from support.filesystem_server import filesystem_server_command  # noqa: F401
from support.toolset_harness import ASYNC_MARKS, call_tool, open_toolset

pytestmark = ASYNC_MARKS


@pytest.fixture
async def tools(filesystem_server_command, tmp_path):  # noqa: F811
    async with open_toolset(Mcp, name="files", command=filesystem_server_command, args=[str(tmp_path)]) as tools:
        yield tools


async def test_text_results_occur_once(tools, tmp_path):
    path = str(tmp_path / "note.txt")
    assert await call_tool(tools["files_write_file"], path=path, content='é "a"\nb') == f"Successfully wrote to {path}"
    assert await call_tool(tools["files_read_text_file"], path=path) == 'é "a"\nb'
    assert await call_tool(tools["files_list_directory"], path=str(tmp_path)) == "[FILE] note.txt"
    tree = await call_tool(tools["files_directory_tree"], path=str(tmp_path))
    assert json.loads(tree) == [{"name": "note.txt", "type": "file"}]
    (tmp_path / "empty.txt").touch()
    assert await call_tool(tools["files_read_text_file"], path=str(tmp_path / "empty.txt")) == ""


async def test_media_is_not_repeated_as_base64(tools, tmp_path):
    for path in [tmp_path / "image.png", tmp_path / "document.pdf"]:
        Image.new("RGB", (40, 40)).save(path)
        assert await call_tool(tools["files_read_media_file"], path=str(path)) == [Attachment(path.read_bytes())]
    (tmp_path / "audio.wav").write_bytes(bytes(1_000))
    result = await call_tool(tools["files_read_media_file"], path=str(tmp_path / "audio.wav"))
    assert result == "[Content of type audio was omitted.]"


async def test_missing_file_is_a_tool_error(tools, tmp_path):
    with pytest.raises(ToolError, match="ENOENT"):
        await call_tool(tools["files_read_text_file"], path=str(tmp_path / "missing.txt"))
