"""The built-in tool kinds."""
