"""Events, run state, the hash chain and pricing. Nothing here does I/O."""
