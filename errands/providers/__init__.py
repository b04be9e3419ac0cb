"""The Messages API client, its stream parser and its rate limiter."""
