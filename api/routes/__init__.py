"""The routes under /v1. Each parses its request, calls a service and renders the result."""
