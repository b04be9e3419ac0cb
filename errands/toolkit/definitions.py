"""Tool definitions: `tool` for a function, and `Toolset` for tools that share a resource while a worker runs."""

import annotationlib
import inspect
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, TypedDict, Unpack, get_args, get_type_hints, overload

import docstring_parser
import jsonschema_rs
from pydantic import AfterValidator, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, create_model
from pydantic.errors import PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from errands.domain.json_codec import encode_json
from errands.domain.validation import StrictModel, format_field_errors, suggest_name
from errands.errors import ConfigError, ToolError
from errands.toolkit.input_schema import NormalizedSchema, drop_malformed_keywords
from errands.toolkit.json_schema import build_input_validator, format_validation_errors

Input = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Call:
    """The context of one tool call. A parameter of this type is hidden from the model."""

    idempotency_key: str
    """The same on every attempt at this call, and on an identical call after an exception or a timeout."""
    run_id: str
    tenant: str | None
    metadata: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Tool:
    """A function with its definition for the model and its options for the worker. Created by `tool`."""

    name: str
    description: str
    input_schema: dict[str, Any]
    function: Callable[..., Any]
    build_arguments: Callable[[Input, Call], dict[str, Any]]
    """Converts the model's input to the function's keyword arguments, or raises ToolError."""
    idempotent: bool = False
    approval: bool | Callable[[Input], bool] = False
    timeout: float = 120
    concurrency: int | None = None
    retries: int = 0
    max_chars: int = 100_000
    restore_input: Callable[[Input], Input] = dict
    """Restores the original schema's property names in the model's input, where the API required others."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", self.name):
            raise ConfigError(f"tool {self.name!r}: a name is 1 to 64 letters, digits, hyphens and underscores")
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise ConfigError(f"tool {self.name}: it must return its result, not yield it")
        if self.retries and not self.idempotent:
            raise ConfigError(
                f"tool {self.name}: retries would repeat its side effects; "
                f"retries={self.retries} requires idempotent=True"
            )
        if self.timeout <= 0 or self.max_chars < 1 or (self.concurrency is not None and self.concurrency < 1):
            raise ConfigError(
                f"tool {self.name}: timeout, concurrency and max_chars must be above zero, "
                f"got {self.timeout}, {self.concurrency} and {self.max_chars}"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def definition(self) -> dict[str, Any]:
        """The tool definition that is sent to the model."""
        return {"name": self.name, "description": self.description, "input_schema": self.input_schema}


@dataclass(frozen=True)
class ServerTool:
    """A tool that Anthropic runs inside the model's turn."""

    definition: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.definition["name"])


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    input_schema: dict[str, Any]
    idempotent: bool
    approval: bool | Callable[[Input], bool]
    timeout: float
    concurrency: int | None
    retries: int
    max_chars: int


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Create a tool from a sync or async function: the schema from its types, the description from its docstring.

    Args:
        name: The name that the model sees; by default the function's name.
        description: Replaces the docstring.
        input_schema: A JSON Schema to use instead of the types. The function then takes one dict, `input`.
        idempotent: Whether a call is safe to repeat. If not, only an operator can repeat one.
        approval: Whether a person must approve each call, or a predicate on the input.
        timeout: The time limit of each attempt, in seconds.
        concurrency: The maximum number of concurrent calls in one worker.
        retries: The number of retries after an exception or a timeout, for an idempotent tool.
        max_chars: A longer result is truncated in the middle.
    """
    for key in options.keys() - ToolOptions.__optional_keys__:
        raise ConfigError(f"a tool has the unknown option {key!r}; {suggest_name(key, ToolOptions.__optional_keys__)}")
    if function is None:
        return partial(tool, **options)
    if not hasattr(function, "__name__"):
        raise ConfigError(f"tool() requires a function, got {type(function).__name__}")
    try:
        return _build_tool(function, options)
    except (NameError, PydanticUserError) as error:
        cause = str(error).partition(". ")[0]
        raise ConfigError(f"tool {function.__name__}: its types have no JSON Schema: {cause}") from None


def _build_tool(function: Callable[..., Any], options: ToolOptions) -> Tool:
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    parameters = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters
    hints = _get_parameter_types(function, parameters)
    if "self" in parameters:
        raise ConfigError(f"tool {function.__name__}: a method cannot be decorated; use tool(self.{function.__name__})")
    call_parameters = [name for name in parameters if _is_call_type(hints.get(name))]
    if "input_schema" in options:
        schema = drop_malformed_keywords(options["input_schema"])
        parse_input = _create_schema_parser(schema)
    else:
        input_parameters = [parameter for name, parameter in parameters.items() if name not in call_parameters]
        schema, parse_input = _create_typed_parser(
            input_parameters, hints, {param.arg_name: param.description for param in docstring.params}
        )
    normalized = NormalizedSchema(schema)

    def build_arguments(input: Input, call: Call) -> dict[str, Any]:
        return parse_input(normalized.restore_names(input)) | dict.fromkeys(call_parameters, call)

    fields: dict[str, Any] = {
        "name": function.__name__,
        "description": (docstring.description or "").strip(),
        **options,
    }
    fields["input_schema"] = normalized.schema
    return Tool(function=function, build_arguments=build_arguments, restore_input=normalized.restore_names, **fields)


def _get_parameter_types(function: Callable[..., Any], parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    """The return type is not evaluated, and `Call` is supplied, since either may be imported under TYPE_CHECKING."""
    annotations = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if parameter.annotation is not parameter.empty
    }
    namespace = {"Call": Call} | getattr(inspect.unwrap(function), "__globals__", {})
    return get_type_hints(SimpleNamespace(__annotations__=annotations), namespace, include_extras=True)


def _is_call_type(hint: Any) -> bool:
    """Also true for a type such as `Call | None`; otherwise the model could supply any tenant."""
    return hint is Call or any(map(_is_call_type, get_args(hint)))


def _create_schema_parser(schema: dict[str, Any]) -> Callable[[Input], dict[str, Any]]:
    validator: jsonschema_rs.Validator = build_input_validator(schema)

    def parse_input(input: Input) -> dict[str, Any]:
        if errors := format_validation_errors(validator, input):
            raise ToolError(f"Invalid input: {errors}")
        return {"input": input}

    return parse_input


class _InputSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """Titles only repeat the names, and would cost tokens in every request."""
        return False

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        if issubclass(schema["cls"], Call):
            raise ConfigError("a Call inside another type would come from the model; give the tool a `call: Call`")
        return super().dataclass_schema(schema)


def _create_typed_parser(
    parameters: list[inspect.Parameter], hints: dict[str, Any], descriptions: dict[str, str | None]
) -> tuple[dict[str, Any], Callable[[Input], dict[str, Any]]]:
    fields: dict[str, Any] = {}
    for parameter in parameters:
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"a tool takes named arguments only, not {parameter}")
        field = Field(alias=name, description=descriptions[name]) if descriptions.get(name) else Field(alias=name)
        default = ... if parameter.default is parameter.empty else parameter.default
        # The prefix keeps an argument named `json` or `schema` from shadowing one of BaseModel's attributes.
        fields[f"arg_{name}"] = (Annotated[hints.get(name, Any), field], default)
    model = create_model("Input", __config__=ConfigDict(extra="forbid"), **fields)
    schema = model.model_json_schema(schema_generator=_InputSchemaGenerator)
    del schema["title"]

    def parse_input(input: Input) -> dict[str, Any]:
        try:
            values = model.model_validate_json(encode_json(input), strict=True)
        except ValidationError as error:
            raise ToolError(f"Invalid input: {format_field_errors(error.errors())}") from None
        return {name.removeprefix("arg_"): value for name, value in vars(values).items()}

    return schema, parse_input


ConfigPath = Annotated[
    Path, AfterValidator(lambda path, info: (info.context or {}).get("config_directory", Path()) / path.expanduser())
]
"""A toolset's setting that is a path, relative to the config file."""


class Toolset(StrictModel):
    """Tools that share a resource, such as a connection pool, for the lifetime of a worker.

    A subclass's fields are the keys of its `[tools.NAME]` table. Those below are common to all: where the table sets
    one, it replaces that option on each tool of the set.
    """

    name: str
    """The NAME of the table."""
    description: str | None = None
    """The user's description of this toolset. It is prepended to each tool's description."""
    idempotent: bool | None = None
    approval: bool | None = None
    timeout: PositiveFloat | None = None
    concurrency: PositiveInt | None = None
    retries: int | None = Field(None, ge=0)
    max_chars: PositiveInt | None = None

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Sequence[Tool | ServerTool]]:
        """Yield the tools. The context manager is entered and exited in the same task.

        A ConfigError stops the worker at startup. Any other error means that a dependency is unavailable: the worker
        retries, and meanwhile only the agents that use this toolset wait.
        """
