"""Python values as JSON, and back. pydantic itself is slow to import, so only typed code loads it."""

import dataclasses
import functools
import json
from typing import TYPE_CHECKING, Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from ._errors import Permanent, Unstorable

if TYPE_CHECKING:
    from pydantic import TypeAdapter

loads = from_json


def dumps(value: object) -> str:
    try:
        return to_json(value).decode()
    except PydanticSerializationError as error:
        raise TypeError(str(error)) from None


def steady(value: object) -> str:
    """As `dumps`, for what a call's id comes from. A set's own order changes from process to process."""

    def plain(value: object) -> object:
        if isinstance(value, set | frozenset):
            return sorted(value, key=steady)
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return value.model_dump(by_alias=True) if hasattr(value, "model_dump") else loads(dumps(value))

    return json.dumps(value, default=plain)


def storable(result: object) -> str:
    """A result that cannot be stored is not worked out again, which would only have its effect again."""
    try:
        text = dumps(result)
        if "NaN" in text or "Infinity" in text:
            loads(text, allow_inf_nan=False)
    except (TypeError, ValueError) as error:
        raise Unstorable(error) from None
    return text


@functools.cache
def adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def validated(kind: Any, text: str, what: str) -> Any:
    """Reads JSON as a type. What does not fit is a failure that no retry would mend."""
    from pydantic import ValidationError

    try:
        return adapter(kind).validate_json(text)
    except ValidationError as error:
        problems = (".".join([what, *map(str, problem["loc"])]) + f": {problem['msg']}" for problem in error.errors())
        raise Permanent("; ".join(problems)) from None
