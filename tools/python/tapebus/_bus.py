import atexit
import contextlib
import os
import uuid
from collections.abc import AsyncIterator, Generator, Iterable, Mapping
from typing import Any, Literal

from typing_extensions import Self, Unpack

from . import _native as native
from ._errors import Closed, exception
from ._json import dumps, loads
from ._messages import Fields, Object, To, context_change, message, names, target
from ._waiting import ASYNC, Waiter

_open: "set[Bus]" = set()


class Bus:
    """A bus, for asyncio: `async with Bus() as bus`, or `bus = await Bus()`.

    `address` is a directory or a server's URL. The default is `TAPEBUS_BUS`, or else `.tapebus`. Under `tapebus work`
    and `tapebus replay` it is their bus, whatever the address.

    A process that holds a directory serves it on loopback, behind a token that only its owner can read, so that the
    `tapebus` command and other programs can open it too. `share=False` turns that off.

    Every call that changes state returns only once the change would survive a power cut.
    """

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        token: str | None = None,
        namespace: str | None = None,
        share: bool = True,
    ) -> None:
        self._options = (address, token, namespace, share)
        self._handle: native.Bus | None = None
        self._waiter: Waiter = ASYNC

    @classmethod
    def _around(cls, handle: native.Bus, waiter: Waiter) -> Self:
        bus = cls()
        bus._handle, bus._waiter = handle, waiter
        return bus

    @property
    def _native(self) -> native.Bus:
        if self._handle is None:
            raise Closed("the bus is not open in this process", "closed")
        return self._handle

    async def __aenter__(self) -> Self:
        if self._handle is None:
            self._handle = await self._waiter.settle(native.Bus.open, *self._options)
            _open.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def close(self) -> None:
        """What agents still hold goes back at no attempt's cost. Against a server, they run on until stopped."""
        if self in _open:
            await self._waiter.settle(self._native.close)
            _open.discard(self)
            self._handle = None

    @property
    def is_replay(self) -> bool:
        """Whether calls are answered from a recording."""
        return self._native.is_replay()

    async def call(self, op: str, /, **fields: Any) -> Any:
        """Runs any call of the session protocol."""
        return loads(await self._waiter.settle(self._native.call, dumps({op: fields})))

    async def publish(self, to: To, payload: Any = None, **fields: Unpack[Fields]) -> Object:
        """Stores a message, and returns its `id`, `seq` and `duplicate`. A known id stores nothing."""
        command = dumps({"publish": {"message": message(to, payload, **fields)}})
        receipt: Object = loads(await self._waiter.settle(self._native.call, command))
        return receipt

    async def publish_all(self, messages: Iterable[Object]) -> list[Object]:
        """Stores messages in order under one sync. If one is refused, those before it are still stored."""
        published = await self.call("publish_all", messages=list(messages))
        receipts: list[Object] = published["receipts"]
        if refused := published.get("refused"):
            raise exception(refused["code"], f"message {len(receipts)}: {refused['message']}")
        return receipts

    async def request(
        self, to: To, payload: Any = None, *, timeout: float | None = None, **fields: Unpack[Fields]
    ) -> Any:
        """Publishes a message and returns its result. Raises `Failed` as soon as it is dead or cancelled."""
        return await self.call("request", message=message(to, payload, **fields), timeout_seconds=timeout)

    async def outcome(self, id: str, *, timeout: float | None = None) -> Any:
        """Waits for the result of a message that is already published."""
        return await self.call("outcome", id=id, timeout_seconds=timeout)

    async def signal(self, id: str, name: str, payload: Any = None) -> None:
        """Sends a signal that the message's handler waits for, or will."""
        await self.call("signal", id=id, name=name, payload=payload)

    async def watch(self, id: str) -> AsyncIterator[str]:
        """The text that the message's handler streams, until the message ends."""
        streamed: Object = {"cursor": 0, "ended": False}
        while not streamed["ended"]:
            streamed = await self.call("watch", id=id, after=streamed["cursor"])
            for piece in streamed["pieces"]:
                yield piece["text"]

    async def show(self, id: str) -> Object:
        """A message with its `state`, `attempts` and `result`."""
        return dict(await self.call("show", id=id))

    async def messages(self, /, **filter: Any) -> AsyncIterator[Object]:
        """What `show` gives, for each message that passes a filter, in the order of publishing.

        A filter may have `trace_id`, `scope_id`, `type`, `target`, `agent`, `states`, `tags`, `since`, `until` and `dead`.
        """
        cursor = 0
        while cursor is not None:
            page = await self.call("find", filter=_filter(filter), page={"cursor": cursor})
            cursor = page["next"]
            for report in page["reports"]:
                yield report

    async def trace(self, id: str) -> Object:
        """A task as a tree, with where its time went."""
        return dict(await self.call("trace", id=id))

    async def stats(self) -> Object:
        """How agents and targets have done since the bus opened."""
        return dict(await self.call("stats"))

    async def status(self) -> Object:
        """The bus at a glance."""
        return dict(await self.call("status"))

    async def agents(self, offering: str | None = None) -> list[Object]:
        """Who there is, or who has one capability or role."""
        return list(await self.call("agents", offering=offering))

    async def cancel(self, id: str) -> int:
        """Cancels a message and its descendants, and returns how many that ended."""
        return int(await self.call("cancel", id=id))

    async def dead_letter(self, id: str) -> Object:
        """A dead message with its attempts, agent, context and call chain."""
        return dict(await self.call("dead_letter", id=id))

    async def redrive(self, id: str) -> None:
        """Queues a dead message again. Its finished steps are kept."""
        await self.call("redrive", id=id)

    async def redrive_all(self, /, **filter: Any) -> list[str]:
        """Redrives the dead letters that pass a filter, as for `messages`, and returns their ids.

        If some are refused, the rest are still redriven, and the first refusal is raised.
        """
        return list(loads(await self._waiter.settle(self._native.redrive_all, dumps(_filter(filter)))))

    async def discard(self, id: str) -> None:
        """Ends a dead message as cancelled."""
        await self.call("discard", id=id)

    async def control(self, action: Literal["pause", "resume", "step", "drain", "terminate"], subject: To) -> None:
        """Acts on an agent, a capability, a role or a scope."""
        await self.call("control", action=action, target=target(subject))

    async def say(self, scope_id: str, text: str) -> Object:
        """Puts a human's message into a scope, for every member and ahead of other work."""
        return dict(loads(await self._waiter.settle(self._native.say, scope_id, text)))

    async def erase(
        self, *, conversation: str | None = None, trace: str | None = None, tag: tuple[str, str] | None = None
    ) -> Object:
        """Removes messages and their descendants from the disk, and returns what `tapebus erase --json` prints."""
        given = {"conversation": conversation, "trace": trace, "tag": tag}
        what = {name: value for name, value in given.items() if value is not None}
        if len(what) != 1:
            raise TypeError("give one of conversation, trace and tag")
        return dict(loads(await self._waiter.settle(self._native.erase, dumps(what))))

    async def context(self, conversation: str, version: int | None = None) -> Object:
        """A conversation's `state` and `snapshot_version`."""
        return dict(await self.call("read_context", conversation_id=conversation, snapshot_version=version))

    async def write_context(
        self, conversation: str, expected_version: int, *, state: Any = None, append: Any = None
    ) -> int:
        """Writes the next version if `expected_version` is still the latest. A new conversation is at 0."""
        write = {"conversation_id": conversation, "expected_version": expected_version, "id": str(uuid.uuid4())}
        return int(await self.call("write_context", change=context_change(state, append), **write))

    async def open_scope(self, /, scope_id: str, members: str | Iterable[str] = (), **fields: Any) -> None:
        """Opens a scope. Opening the same one again succeeds."""
        await self.call("open_scope", scope_id=scope_id, members=names(members), **fields)

    async def close_scope(self, scope_id: str) -> int:
        """Closes a scope, and returns how many messages that cancelled."""
        return int(await self.call("close_scope", scope_id=scope_id))

    async def put_artifact(self, /, name: str, content: bytes | os.PathLike[str], **fields: Any) -> Object:
        """Stores bytes, or the file at a `Path`, and returns the attachment that points at just this content."""
        if isinstance(content, str):
            raise TypeError("content: expected bytes, or a pathlib.Path to a file")
        return dict(
            loads(await self._waiter.settle(self._native.put_artifact, dumps({"name": name, **fields}), content))
        )

    async def read_artifact(self, artifact: str | Mapping[str, Any]) -> bytes:
        """The content that a name has now, or that an attachment pinned."""
        return bytes(await self._waiter.settle(self._native.read_artifact, dumps(artifact)))


def _filter(given: Object) -> Object:
    return {**given, "tags": list(given.get("tags", {}).items())}


@atexit.register
def _close_all() -> None:
    """Otherwise the next opening would take the program's end for a crash."""
    for bus in list(_open):
        with contextlib.suppress(native.Refusal):
            bus._native.close().wait()


_inherited: list[native.Bus] = []


def _disown_all() -> None:
    """A fork has none of the bus's threads, so it must neither use a handle nor drop one."""
    while _open:
        bus = _open.pop()
        _inherited.append(bus._native)
        bus._handle = None


os.register_at_fork(after_in_child=_disown_all)
