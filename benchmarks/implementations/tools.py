"""The tool, as the Errands worker imports it."""

from benchmarks import workloads
from errands import tool

lookup = tool(workloads.lookup, idempotent=True)
