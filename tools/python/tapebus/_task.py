import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from typing_extensions import Unpack

from . import _native as native
from ._bus import Bus
from ._errors import Failed, Timeout, describe
from ._json import adapter, dumps, loads, steady, storable, validated
from ._messages import Answer, Fields, Object, To, message, names
from ._waiting import Waiter

#: The step whose work is running, and the task that it was begun through.
_within: ContextVar["tuple[Task, native.Task] | None"] = ContextVar("tapebus_step", default=None)


class Task:
    """One attempt at one message, as an `async def` handler gets it.

    Requests, tool calls, model calls and steps are durable: a later attempt that makes the same call gets the stored
    result.
    """

    def __init__(self, own: native.Task, waiter: Waiter) -> None:
        self._own = own
        self._waiter = waiter
        self._payload: tuple[Any, ...] = ()
        #: Whether the attempt is over. An `async def` handler is also cancelled; a plain one can only look here.
        self.cancelled = False

    @property
    def _native(self) -> native.Task:
        """Calls made within a step are that step's."""
        within = _within.get()
        return within[1] if within is not None and within[0] is self else self._own

    @functools.cached_property
    def message(self) -> Object:
        """The whole envelope."""
        return dict(loads(self._own.message()))

    @property
    def payload(self) -> Any:
        # Before Python 3.12, `cached_property` takes a lock that costs more than the parsing.
        if not self._payload:
            self._payload = (loads(self._own.payload()),)
        return self._payload[0]

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self._own.attempt()

    @property
    def key(self) -> str:
        """An idempotency key for outside services, which no retry changes. A step or a tool has its own."""
        return self._native.key()

    @functools.cached_property
    def bus(self) -> Bus:
        """The bus as this agent, for artifacts, scopes and all else that is not part of the attempt."""
        return Bus._around(self._own.bus(), self._waiter)

    async def _settle(self, call: Callable[..., native.Pending], *arguments: Any) -> Any:
        return loads(await self._waiter.settle(call, *arguments))

    async def _call(self, op: str, /, **fields: Any) -> Any:
        task = self._native
        return await self._settle(task.call, steady({op: {"lease": task.lease(), **fields}}))

    async def send(self, to: To, payload: Any = None, **fields: Unpack[Fields]) -> Object:
        """Sends a child message at once. A later attempt does not send it twice."""
        return dict(await self._call("publish", message=message(to, payload, **fields)))

    async def request(
        self, to: To, payload: Any = None, *, timeout: float | None = None, **fields: Unpack[Fields]
    ) -> Any:
        """Sends a child message and returns its result, with this attempt's clock stopped."""
        return await self._call("request", message=message(to, payload, **fields), timeout_seconds=timeout)

    async def broadcast(self, payload: Any) -> Object:
        """Sends to every other member of the message's scope."""
        return dict(await self._settle(self._native.broadcast, steady(payload)))

    async def reply(self, payload: Any) -> Object:
        """Sends a `task_response` at once. The final answer needs none of this: it is the handler's result."""
        return dict(await self._settle(self._native.reply, steady(payload)))

    async def open_scope(self, name: str, members: str | Iterable[str] = ()) -> str:
        """Opens a scope for a subtask, within the message's own, and returns its id. Every attempt gets the same."""
        return str(await self._settle(self._native.open_scope, name, names(members)))

    async def call_tool(self, name: str, /, **arguments: Any) -> Any:
        """Calls one of the agent's tools, or else whoever offers the capability of this name."""
        return await self._settle(self._native.call_tool, name, steady(arguments))

    async def step(self, name: str, input: Any, work: Callable[[], Any], *, returns: Any = None) -> Any:
        """Runs `work()` once, however often the message is tried. It may be plain or async, and call any SDK.

        A later attempt with the same `name` and `input` gets the stored result. So every attempt gets it as plain JSON
        values, or as the type `returns`. A step that fails or is cut off runs again, with the same `key`.
        """
        step = await self._waiter.settle(self._native.begin_step, steady(message(name, input, type="step")))
        result = step if isinstance(step, str) else await self._run_step(step, work)
        return loads(result) if returns is None else validated(returns, result, "result")

    async def _run_step(self, step: native.Task, work: Callable[[], Any]) -> str:
        outer = _within.set((self, step))
        try:
            result = storable(await self._waiter.run(work))
        except Exception as error:
            await self._waiter.settle(step.fail_step, dumps(describe(error)))
            raise
        except BaseException:
            step.abandon()
            raise
        finally:
            _within.reset(outer)
        return str(await self._waiter.settle(step.complete_step, result))

    async def wait_for(self, name: str, *, timeout: float | None = None) -> Any:
        """Returns the payload of the signal of this name for the message.

        If it has not come, the message is parked and holds nothing. The signal, or the timeout, starts the handler
        again, which gets back here through its stored steps.
        """
        try:
            return await self._call("wait_for", name=name, timeout_seconds=timeout)
        except Failed as error:
            raise (Timeout(str(error), error.code) if error.code == "timeout" else error) from None

    async def chat(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        output: Any = None,
        model: str | None = None,
        system: str | None = None,
        tools: Sequence[str] | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        max_rounds: int | None = None,
        stream: bool | None = None,
    ) -> Answer:
        """Asks the agent's model, and runs the tools that it calls, until it answers in words.

        `prompt` is a text, or OpenAI chat messages. With a type as `output`, the model answers in JSON that fits it,
        and the answer's `value` has that type.
        """
        given = {
            "messages": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt,
            "output_schema": None if output is None else adapter(output).json_schema(),
            "model": model,
            "system": system,
            "tools": None if tools is None else names(tools),
            "temperature": temperature,
            "max_tokens": max_tokens,
            "max_rounds": max_rounds,
            "stream": stream,
        }
        read = None if output is None else functools.partial(validated, output, what="output")
        asked = steady({name: value for name, value in given.items() if value is not None})
        answer = Answer(**await self._settle(self._native.chat, asked, read))
        answer.value = read(answer.text) if read else None
        return answer

    async def recall(self, tokens: int, *, model: str | None = None) -> list[Object]:
        """What has been said in the message's scope, as chat messages within a budget. `model` writes the summary."""
        return list(await self._settle(self._native.remember, tokens, model, None))

    async def condense(
        self, turns: Sequence[Mapping[str, Any]], tokens: int, *, model: str | None = None
    ) -> list[Object]:
        """As `recall`, for a chat that you keep yourself. It keeps each message that has `"important": True`."""
        return list(await self._settle(self._native.remember, tokens, model, steady(turns)))

    async def context(self) -> Any:
        """The conversation's state that the message pinned, or None if it belongs to no conversation."""
        context = await self._call("context")
        return context and context["state"]

    async def stream(self, text: str) -> None:
        """Shows text to whoever watches the message. It is not stored."""
        await self._call("stream", text=text)

    async def extend(self, seconds: float | None = None, *, progress: Any = None) -> None:
        """Keeps the lease for this long from now, or for its whole timeout again, and notes progress."""
        await self._call("extend", seconds=seconds, progress=progress)

    async def report_state(self, state: Any) -> None:
        """Reports the agent's state, which `status` and dead letters show."""
        await self.bus.call("heartbeat", state=state)
