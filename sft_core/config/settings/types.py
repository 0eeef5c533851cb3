"""The types of settings, with the lenient spellings that a recipe may use for each."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def omitted_if(default: object) -> Any:
    """For a setting that is newer than a release, so that it changes no stored recipe or digest."""
    return Field(exclude_if=lambda value: value == default)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def without_nulls(entries: Any) -> Any:
    if not isinstance(entries, dict):
        return {} if entries is None else entries
    return {key: value for key, value in entries.items() if value is not None}


def _with_dotted_keys(entries: Any) -> Any:
    """Flatten the keys, because `--set gate.min.hard.accuracy=0.7` arrives nested."""
    if not isinstance(entries, dict):
        return entries
    flat: dict[Any, Any] = {}
    for key, value in entries.items():
        inner = _with_dotted_keys(value) if isinstance(value, dict) else {None: value}
        flat |= {key if name is None else f"{key}.{name}": each for name, each in inner.items()}
    return flat


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("is not a text encoding; try cp1252, latin-1 or utf-16") from None
    return name


Number = Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0)]
Count = Annotated[Whole, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
Devices = Annotated[
    tuple[Whole, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else listed(value)),
    AfterValidator(lambda devices: tuple(dict.fromkeys(devices))),
]
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]
Identifier = Annotated[Name, Field(pattern=r"^\w[\w-]*$")]
# YAML reads the constant expression `true` as a boolean.
Expression = Annotated[
    Name, BeforeValidator(lambda text: str(text) if type(text) is bool else text)
]
Values = Annotated[tuple[JsonValue, ...], BeforeValidator(listed)]

Endpoint = Annotated[str, Field(pattern=r"^https?://[^@]+$")]
Variable = Annotated[Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None, omitted_if(None)]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
Limits = Annotated[
    dict[str, Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]],
    BeforeValidator(lambda limits: without_nulls(_with_dotted_keys(limits))),
]
