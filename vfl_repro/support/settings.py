"""Settings as dataclasses, whose annotations pydantic checks. A mistake gets a plain message."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, TypeVar, get_origin, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from vfl_repro.errors import UserError, did_you_mean

T = TypeVar("T")

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, le=2**32)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]
Name = str | int  # Hydra reads a name made of digits as a number

# Without strict, pydantic takes True and "5" for integers.
RULES = ConfigDict(strict=True, allow_inf_nan=False)


class Settings:
    """The base of a dataclass whose fields are config keys. They are checked when it is made.

    `group` is what the keys are under, such as "attack". A field of type `Any` is not checked. A
    `Sequence` also takes one value or None, and is kept as a tuple. A check that involves several
    fields goes into `__post_init__`, after this one.
    """

    group: ClassVar[str] = ""

    def __post_init__(self) -> None:
        prefix = f"{self.group}." if self.group else ""
        declaration: Any = type(self)
        for name, kind in _checked_fields(declaration).items():
            value = checked(prefix + name, getattr(self, name), kind)
            object.__setattr__(self, name, value)  # the dataclass may be frozen


def checked(key: str, value: Any, kind: Any) -> Any:
    """`value` as the annotation `kind`, or a `UserError` that names `key` and what it takes."""
    adapter = _adapter(kind)
    given = _as_tuple(value) if get_origin(kind) is Sequence else value
    try:
        return adapter.validate_python(_plain_numbers(given))
    except ValidationError as error:
        wrong = error.errors()[0]["input"] if get_origin(kind) is Sequence else value
        raise UserError(_message(key, wrong, adapter.json_schema())) from None


def whole_number(key: str, value: Any, low: int = 0, high: int | None = None) -> int:
    """For limits that are known only once the data or the model is."""
    return checked(key, value, _whole_between(low, high))


@cache
def _whole_between(low: int, high: int | None) -> Any:
    return Annotated[int, Field(ge=low, le=high)]


@cache
def _checked_fields(settings: Any) -> dict[str, Any]:
    hints = get_type_hints(settings, include_extras=True)
    names = [field.name for field in fields(settings) if field.init]
    return {name: hints[name] for name in names if hints[name] is not Any}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=RULES)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple | set | range) else (value,)


def _plain_numbers(value: Any) -> Any:
    """NumPy's numbers as Python's, and 1e3 as a whole number."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain_numbers, value))
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    number: Any = value
    return (
        int(number) if isinstance(value, Integral) or float(number).is_integer() else float(number)
    )


def _message(key: str, value: Any, schema: dict[str, Any]) -> str:
    options = _options(schema)
    if all("enum" in option for option in options):
        choices = [str(choice) for option in options for choice in option["enum"]]
        hint = did_you_mean(str(value), choices)
        return f"{key}={value} is not known. Use one of: {', '.join(choices)}.{hint}"
    kinds = dict.fromkeys(map(_in_words, options))
    return f"{key}={value} is not valid. Use {' or '.join(kinds)}."


def _options(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The kinds of value that a JSON schema allows, or that its items may be. Null is left out."""
    if "anyOf" in schema:
        return [option for branch in schema["anyOf"] for option in _options(branch)]
    if schema.get("items"):
        return _options(schema["items"])
    if "const" in schema:
        return [{"enum": [schema["const"]]}]
    return [] if schema.get("type") == "null" else [schema]


def _in_words(schema: dict[str, Any]) -> str:
    low = schema.get("minimum")
    high = schema.get("maximum")
    if "enum" in schema:
        return ", ".join(map(str, schema["enum"]))
    if schema.get("type") == "integer" and low is not None:
        span = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        return f"a whole number {span}"
    if schema.get("type") == "number":
        limits = {
            "above": schema.get("exclusiveMinimum"),
            "of at least": low,
            "below": schema.get("exclusiveMaximum"),
            "at most": high,
        }
        stated = [f"{words} {limit:g}" for words, limit in limits.items() if limit is not None]
        return f"a number {' and '.join(stated)}".strip()
    names = {
        "integer": "a whole number",
        "boolean": "true or false",
        "string": "text",
        "array": "a list",
        "object": "a mapping, {NAME:VALUE}",
    }
    return names.get(schema.get("type", ""), "another value")


def from_keys(target: Callable[..., T], keys: Mapping[str, Any], group: str) -> T:
    """`target(**keys)`, with a plain message if it takes other keys. `_args_` go by position."""
    named = {name: value for name, value in keys.items() if name != "_args_"}
    try:
        return target(*keys.get("_args_", ()), **named)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        known = inspect.signature(target).parameters
        hint = "".join(did_you_mean(name, known) for name in named if name not in known)
        raise UserError(f"The settings of {group} do not fit its class: {error}.{hint}") from error
