"""Logging and secret masking."""
