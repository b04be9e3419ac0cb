"""One function for each operation, which checks its permission. Routes, the console and commands call these."""
