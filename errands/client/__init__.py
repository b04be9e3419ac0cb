"""Python clients for the HTTP API."""

from errands.client.blocking import Client
from errands.client.operations import AsyncClient

__all__ = ["AsyncClient", "Client"]
