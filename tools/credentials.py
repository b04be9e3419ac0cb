"""The `credentials` setting: a user's function from a Call to the values of a table's {placeholders}."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pkgutil import resolve_name

from errands.errors import ConfigError, ToolError
from errands.observability.secrets import register_call_secret
from errands.toolkit.definitions import Call
from errands.toolkit.user_code import call_user_function

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")


class CredentialsProvider:
    def __init__(self, toolset_name: str, function_path: str, placeholders: Collection[str]) -> None:
        self._function_path, self._placeholders = function_path, placeholders
        try:
            self._function: Callable[[Call], object] = resolve_name(function_path)
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(
                f"tools.{toolset_name}.credentials: {function_path} cannot be imported: {cause}"
            ) from None
        if not callable(self._function):
            raise ConfigError(f"tools.{toolset_name}.credentials: {function_path} is not a function")

    async def fetch_values(self, call: Call, unmasked_names: Collection[str] = ()) -> dict[str, str]:
        """The value of each placeholder, masked in the rest of this call unless its name is in `unmasked_names`."""
        try:
            values = await call_user_function(partial(self._function, call))
        except ToolError:
            raise
        except Exception as error:
            # No request was sent, so this is never an unknown outcome. The message may hold an unmasked secret.
            raise ToolError(f"The credentials function {self._function_path} raised {type(error).__name__}.") from error
        if not isinstance(values, Mapping):
            raise ToolError(f"{self._function_path} must return a dict, but returned {type(values).__name__}.")
        if missing_names := sorted(name for name in self._placeholders if values.get(name) in (None, "")):
            raise ToolError(f"{self._function_path} returned no value for {', '.join(missing_names)}.")
        string_values = {name: str(values[name]) for name in self._placeholders}
        for name, text in string_values.items():
            if name not in unmasked_names and text != call.tenant:  # Masking the tenant's name would corrupt results.
                register_call_secret(text)
        return string_values
