"""Messages, and what handlers end with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias, TypedDict

from typing_extensions import Unpack

Object: TypeAlias = dict[str, Any]
#: A capability's name, a target, or a list of those.
To: TypeAlias = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]


class Target:
    """Who should receive a message. A plain string stands for a capability."""

    @staticmethod
    def capability(name: str, **labels: str) -> Object:
        return {"type": "capability", "name": name, "labels": labels}

    @staticmethod
    def role(name: str, **labels: str) -> Object:
        return {"type": "role", "name": name, "labels": labels}

    @staticmethod
    def agent(name: str) -> Object:
        return {"type": "agent", "name": name}

    @staticmethod
    def topic(name: str) -> Object:
        return {"type": "topic", "name": name}

    @staticmethod
    def scope(name: str) -> Object:
        return {"type": "scope", "name": name}


class Fields(TypedDict, total=False):
    """The rest of an envelope. `conversation` is short for a `context_ref` to its latest state."""

    id: str
    type: str
    source: str
    trace_id: str
    parent_id: str
    priority: int
    ttl_seconds: float
    max_retries: int
    deliver_at: datetime | str
    expires_at: datetime | str
    order_key: str
    after: Sequence[str]
    reply_to: To
    conversation: str
    context_ref: Mapping[str, Any]
    attachments: Sequence[str | Mapping[str, Any]]
    scope_id: str
    access_scope: Sequence[str]
    read_only: bool
    tags: Mapping[str, str]
    meta: Any


def target(to: To) -> Any:
    if isinstance(to, str):
        return {"type": "capability", "name": to}
    return to if isinstance(to, Mapping) else [target(member) for member in to]


def message(to: To, payload: Any = None, **fields: Unpack[Fields]) -> Object:
    """A message, for `Bus.publish_all` or a `Completion`."""
    whole: Object = {"target": target(to), "payload": payload, **fields}
    if "reply_to" in whole:
        whole["reply_to"] = target(whole["reply_to"])
    if "conversation" in whole:
        whole["context_ref"] = {"conversation_id": whole.pop("conversation")}
    return whole


def context_change(state: Any, append: Any) -> Object | None:
    if state is not None and append is not None:
        raise ValueError("give a context's new state or an addition to it, not both")
    return {"state": state} if state is not None else None if append is None else {"append": append}


def names(given: str | Iterable[str]) -> list[str]:
    """Lets one name stand for a list of one, and not for a list of its letters."""
    return [given] if isinstance(given, str) else list(given)


@dataclass
class Completion:
    """A result, with follow-up messages and a change to the conversation. All are stored together, or none."""

    result: Any = None
    send: Sequence[Object] = ()
    #: The conversation's next state.
    state: Any = None
    #: Or else an addition to it: lists are extended, and other members are set.
    append: Any = None


@dataclass
class Answer:
    """How a chat ended."""

    #: The model's last reply.
    text: str
    #: Whether that stopped at `max_tokens`.
    truncated: bool
    #: All that the model and the tools added to the chat, as OpenAI chat messages.
    turns: list[Object]
    #: `input_tokens` and `output_tokens`, for all of it.
    usage: dict[str, int]
    #: The text as the type that `output` named.
    value: Any = None
