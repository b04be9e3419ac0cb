"""Fixtures, helpers and sample projects that the tests share."""
