"""The `anthropic` package with its thousands of types imported lazily, which saves 1 s of startup time."""

import sys


def _should_import_lazily(importer: str | None, name: str, _: object) -> bool:
    """Imports in a module that defines a type stay eager, because pydantic reads that module's namespace."""
    if not (importer and importer.startswith("anthropic") and name.startswith("anthropic.types")):
        return False
    return not importer.startswith("anthropic.types.") or hasattr(sys.modules[importer], "__path__")


_previous_mode, _previous_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
sys.set_lazy_imports_filter(_should_import_lazily)
sys.set_lazy_imports("all")
try:
    import anthropic as anthropic
finally:
    sys.set_lazy_imports(_previous_mode)
    sys.set_lazy_imports_filter(_previous_filter)
