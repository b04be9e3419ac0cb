"""Postgres, a module for each subject. Every write is a single statement, so a frozen process holds no lock."""
