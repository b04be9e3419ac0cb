"""Pydantic models that reject unknown keys, and validation errors in the form that users see."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from errands.errors import FieldError, format_errors

_MAX_UNKNOWN_KEYS = 20


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """The end of a message about the unknown `name`."""
    choices = sorted(choices)
    if matches := get_close_matches(name[:100], choices, 1):
        return f"did you mean {matches[0]}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none"


def convert_field_errors(errors: Iterable[Mapping[str, Any]], *prefix: str) -> list[FieldError]:
    """From Pydantic's errors, without the input values, which may be large or secret."""
    return [
        FieldError(
            tuple(part[:100] if isinstance(part, str) else part for part in (*prefix, *error["loc"])),
            error["msg"].removeprefix("Value error, "),
        )
        for error in errors
    ]


def format_field_errors(errors: Iterable[Mapping[str, Any]], *prefix: str) -> str:
    return format_errors(convert_field_errors(errors, *prefix))


class StrictModel(BaseModel):
    """Input from a user, in which a misspelt key is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="wrap")
    @classmethod
    def _reject_unknown_keys(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Like `extra="forbid"`, with a suggestion for each key."""
        fields = cls.model_fields
        if not isinstance(data, dict) or data.keys() <= fields.keys():
            return validate(data)
        unknown_keys = [str(key) for key in data if key not in fields][:_MAX_UNKNOWN_KEYS]
        errors = [_build_error((), f"unknown key {key[:100]!r}; {suggest_name(key, fields)}") for key in unknown_keys]
        try:
            validate({key: data[key] for key in fields if key in data})
        except ValidationError as error:
            errors += [_build_error(details["loc"], details["msg"]) for details in error.errors()]
        raise ValidationError.from_exception_data(cls.__name__, errors)


def _build_error(location: tuple[str | int, ...], message: str) -> InitErrorDetails:
    error_type = PydanticCustomError("invalid", "{message}", {"message": message.encode(errors="replace").decode()})
    return InitErrorDetails(type=error_type, loc=location, input=None)
