"""errands.toml loads regardless of its byte-order mark, line ends and blank lines."""

import pytest

from errands.config.file import load_config
from support.api_helpers import API_CONFIG
from support.text_formats import TEXT_FORMATS


@pytest.mark.parametrize("format_name", TEXT_FORMATS)
def test_config_parses_identically_in_every_format(format_name, tmp_path, monkeypatch):
    monkeypatch.setenv("ERRANDS_CONFIG", str(tmp_path / "errands.toml"))
    text = API_CONFIG.read_text() + '[agents.writer]\nsystem = """Be\\n\\\n  brief."""\n'
    (tmp_path / "errands.toml").write_text(text)
    expected_config = load_config()
    (tmp_path / "errands.toml").write_bytes(TEXT_FORMATS[format_name](text).encode())
    assert load_config() == expected_config and expected_config.agents["writer"].system == "Be\nbrief."
