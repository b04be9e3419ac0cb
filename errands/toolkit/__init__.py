"""The classes and functions that built-in and user-defined tools share."""
