"""The HTTP API, the console, and the gauges that are read from Postgres."""
