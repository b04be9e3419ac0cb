"""The monitoring files in deploy/, checked by Prometheus's and Alertmanager's own tools."""

import subprocess
from pathlib import Path

import pytest
import yaml

from support.external_programs import require_program

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"


def assert_command_succeeds(program: str, *arguments: str | Path) -> None:
    result = subprocess.run([require_program(program), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_prometheus_accepts_its_config() -> None:
    assert_command_succeeds("promtool", "check", "config", DEPLOY / "prometheus.yml")


def test_alert_rule_tests_pass() -> None:
    assert_command_succeeds("promtool", "test", "rules", DEPLOY / "alerts.test.yml")


def test_alertmanager_accepts_its_config() -> None:
    assert_command_succeeds("amtool", "check-config", DEPLOY / "alertmanager.yml")


@pytest.mark.parametrize("receiver", ["slack", "pagerduty", "webhook"])
def test_uncommented_receiver_is_a_valid_config(receiver: str, tmp_path: Path) -> None:
    key = f"{receiver}_configs"
    edited = (DEPLOY / "alertmanager.yml").read_text().replace(f"# {key}", key).replace("YOUR_URL", "http://127.0.0.1")
    assert key in yaml.safe_load(edited)["receivers"][0]
    (tmp_path / "alertmanager.yml").write_text(edited)
    assert_command_succeeds("amtool", "check-config", tmp_path / "alertmanager.yml")
