"""The process that works on runs. Start reading at `loop`."""
