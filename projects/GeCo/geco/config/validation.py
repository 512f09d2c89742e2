"""Pydantic types for values that may arrive as text, and GeCo's error messages for them."""

import ast
import contextlib
import difflib
import os
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import ErrorDetails

from geco.errors import GeCoError
from geco.utils.io.plain_yaml import parse_yaml

_FROM_TEXT = BeforeValidator(str)  # so that `True` is no number, and a NumPy scalar is one
# By pydantic's error type, the words that follow "must be". A ValueError's message is used as it is.
_REQUIREMENTS = {
    "value_error": "{error}",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "one name, not several",
    "int_parsing": "an integer",
    "int_type": "an integer",
    "float_parsing": "a number",
    "finite_number": "finite",
    "greater_than_equal": "at least {ge:,}",
    "less_than_equal": "at most {le:,}",
    "list_type": "a list",
    "dict_type": "a mapping of `key: value` lines",
    "model_type": "a mapping of `key: value` lines",
}


class Document(BaseModel):
    """The base of a user-written file's schema: immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def validate_document[T: BaseModel](schema: type[T], data: Any, origin: object) -> T:
    """Validate `data` against `schema`, or raise a GeCoError that names `origin` and the invalid key."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        details = error.errors()
        # A misspelled key also leaves a required one missing.
        detail = next((entry for entry in details if entry["type"] == "extra_forbidden"), details[0])
        raise GeCoError(f"{origin}: {_format_error(detail, list(schema.model_fields))}") from error


def _format_error(detail: ErrorDetails, top_level_keys: list[str]) -> str:
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] == "missing":
        return f"the key `{key}` is missing."
    if detail["type"] != "extra_forbidden":
        subject = f"`{key}`" if key else "the content"
        return f"{subject} is {detail['input']!r}, but must be {format_requirement(detail)}."
    if len(detail["loc"]) > 1:
        return f"unknown key `{key}`. Remove it."
    hint = "".join(f"Did you mean `{match}`? " for match in difflib.get_close_matches(key, top_level_keys, 1))
    return f"unknown key `{key}`. {hint}The keys are: {', '.join(top_level_keys)}."


def format_requirement(detail: ErrorDetails) -> str:
    """Return the words that follow "must be" for one entry of `ValidationError.errors()`."""
    context = detail.get("ctx", {})
    if detail["type"] == "literal_error":
        return "one of " + context["expected"].replace("'", "").replace(" or ", ", ")
    if detail["type"] in _REQUIREMENTS:
        return _REQUIREMENTS[detail["type"]].format(**context)
    return detail["msg"].removeprefix("Input should be ")


@cache
def get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


@cache
def make_integer_type(minimum: int = 0, maximum: int = 10**9) -> Any:
    return Annotated[int, Field(ge=minimum, le=maximum), _FROM_TEXT]


@cache
def make_float_type(minimum: float | None = 0, maximum: float | None = None) -> Any:
    return Annotated[float, Field(ge=minimum, le=maximum, allow_inf_nan=False), _FROM_TEXT]


@cache
def make_list_type(item_type: Any, *lengths: int, allow_empty: bool = True) -> Any:
    """Make the type of a list with one of `lengths`, or of any length if there are none."""

    def parse_items(value: Any) -> list[Any]:
        items = _parse_list(value)
        if lengths and len(items) not in lengths:
            raise ValueError(f"a list of {' or '.join(str(length) for length in lengths if length)} values")
        if not (items or allow_empty):
            raise ValueError("a list of at least one value")
        return items

    return Annotated[list[item_type], BeforeValidator(parse_items)]


def _parse_list(value: Any) -> list[Any]:
    """Accept a list, Detectron2's `("a",)`, YAML's `[a, b]`, an array or a single item."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if value in (None, ""):
        return []
    if isinstance(value, str) and value.startswith(("(", "[")):
        with contextlib.suppress(SyntaxError, ValueError, GeCoError):
            value = ast.literal_eval(value) if value[0] == "(" else parse_yaml(value, "The value")
    return list(value) if isinstance(value, list | tuple) else [value]


def _convert_scalar_to_text(value: Any) -> Any:
    if isinstance(value, list | dict):
        return value
    return "" if value is None else str(value)


def _require_increasing(bounds: list[float]) -> list[float]:
    if bounds and bounds[0] >= bounds[1]:
        raise ValueError("a low value and then a higher one")
    return bounds


def _require_scale(factor: float) -> float:
    if 0 < factor < 0.01:  # 0 is automatic
        raise ValueError("at least 0.01")
    return factor


Flag = Annotated[bool, _FROM_TEXT]
Text = Annotated[str, BeforeValidator(_convert_scalar_to_text)]
PathText = Annotated[Text, AfterValidator(lambda path: os.path.expanduser(path))]
ScaleFactor = Annotated[
    float, Field(ge=0, le=8, allow_inf_nan=False), _FROM_TEXT, AfterValidator(_require_scale)
]
if TYPE_CHECKING:
    IntensityRange = list[float]
    Bands = list[int]
else:
    IntensityRange = Annotated[
        make_list_type(make_float_type(None), 0, 2), AfterValidator(_require_increasing)
    ]
    Bands = make_list_type(make_integer_type(1, 65_535), 0, 1, 3)
