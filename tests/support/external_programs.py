"""A pytest plugin for tests that run external programs: a missing program skips the test, and in CI a skip fails."""

import os
import shutil

import pytest


def require_program(program):
    """The path of `program`, or skip the test. Debian installs servers in /usr/sbin, which only root has on PATH."""
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin")
    return path or pytest.skip(f"{program} is not installed")


def fail_if_skipped_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"No test may be skipped when CI is set. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))
