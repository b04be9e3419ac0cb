"""A scripted Messages API, for testing agents and tools without an API key or charges."""

from errands.testing.model import ScriptedModel
from errands.testing.script import Error, Reply, Request, Script, call, thinking

__all__ = ["Error", "Reply", "Request", "Script", "ScriptedModel", "call", "thinking"]
