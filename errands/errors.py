"""The errors that users see. Each message names the cause, and commands print it without a traceback."""

from collections.abc import Sequence
from typing import NamedTuple, Self

lazy from errands.schemas.responses import Run

_MAX_ERRORS_IN_DETAIL = 10


class FieldError(NamedTuple):
    loc: tuple[str | int, ...]
    """The path of the field, such as ("runs", 3, "goal"). Empty for the request as a whole."""
    message: str


def format_errors(errors: Sequence[FieldError]) -> str:
    return "; ".join(
        f"{'.'.join(map(str, error.loc))}: {error.message}" if error.loc else error.message
        for error in errors[:_MAX_ERRORS_IN_DETAIL]
    )


class ErrandsError(Exception):
    """The base class of all of these."""


class ConfigError(ErrandsError):
    """An error in the config file or the environment. It is not transient."""


class ToolError(ErrandsError):
    """Raised by a tool to tell the model what was wrong with its call. It is not retried."""


class UnknownOutcome(ErrandsError):
    """Raised by a tool that cannot determine whether its side effect happened."""


class ApiError(ErrandsError):
    """A request that the API rejected or could not serve."""

    status = 500
    code = "internal_error"
    """A stable identifier of the cause. Match on this, and never on the message."""
    accepted: Sequence[Run] = ()
    """From `submit_many`: the runs that its earlier requests have created."""

    def __init__(self, detail: str = "", *, code: str | None = None, errors: Sequence[FieldError] = ()) -> None:
        super().__init__(detail or format_errors(errors))
        self.code, self.errors = code or self.code, errors

    @classmethod
    def for_field(cls, name: str, message: str, *, code: str | None = None) -> Self:
        """`name` may be a dotted path."""
        return cls(code=code, errors=[FieldError(tuple(name.split(".")), message)])


class Unauthorized(ApiError):
    """The key is missing, invalid or revoked."""

    status, code = 401, "unauthorized"


class Forbidden(ApiError):
    """The key lacks the permission."""

    status, code = 403, "forbidden"


class NotFound(ApiError):
    """The resource does not exist, or is outside the key's scope."""

    status, code = 404, "not_found"


class Conflict(ApiError):
    """The run is in the wrong state, or an idempotency key was reused with another body."""

    status, code = 409, "conflict"


class TooLarge(ApiError):
    """The request exceeds a documented limit."""

    status, code = 413, "too_large"


class Invalid(ApiError):
    """One or more fields are invalid. `errors` lists them all."""

    status, code = 422, "invalid_request"


class Unavailable(ApiError):
    """The API or its database cannot be reached."""

    status, code = 503, "unavailable"


class NoAnswer(ErrandsError):
    """The awaited run is dead, cancelled, waiting for an approval, or unfinished at the timeout."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run = run

    def __str__(self) -> str:
        cause = ": ".join(filter(None, [self.run.reason, self.run.detail]))
        if tool_names := [call.tool for call in self.run.pending_approvals]:
            cause = f"for an approval of {', '.join(tool_names)}"
        return f"run {self.run.id} is {self.run.state}" + (f" ({cause})" if cause else "")
