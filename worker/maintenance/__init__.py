"""Periodic tasks that every worker runs, with no leader."""
