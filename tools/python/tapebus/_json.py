"""Python values as JSON, and back. pydantic is slow to import, so only typed code loads it."""

import functools
import json
from typing import TYPE_CHECKING, Any

from ._errors import Permanent, Unstorable

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def _plain(value: object) -> object:
    if isinstance(value, set | frozenset):
        # Its own order changes from process to process, and with it a step's id would.
        return sorted(value, key=dumps)

    from pydantic_core import PydanticSerializationError, to_jsonable_python

    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON") from None


dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain).encode
loads = json.loads


def storable(result: object) -> str:
    """A result that cannot be stored is not worked out again, which would only have its effect again."""
    try:
        text = dumps(result)
        if not text.isascii():
            text.encode()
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
