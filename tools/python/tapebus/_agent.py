import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

from ._functions import Function, Handler, Tool
from ._messages import Object, names

F = TypeVar("F", bound=Callable[..., Any])


class Agent:
    """An agent: what it offers, its model and tools, and its handlers.

    `timeout` is the seconds for one attempt, and `retries` the attempts after the first, for messages that set none.
    `model` is `PROVIDER/MODEL`, or a name from the file `models`. With a model and no handler, the agent puts each
    payload to the model, and gives the text of the answer as its result. With `admin`, on an admin's bus, it may do
    all that an admin may, such as subscribe to `$bus.dead`.
    """

    def __init__(
        self,
        name: str,
        capabilities: str | Iterable[str] = (),
        *,
        description: str | None = None,
        model: str | None = None,
        system: str | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        timeout: float | None = None,
        retries: int | None = None,
        concurrency: int | None = None,
        roles: str | Iterable[str] = (),
        subscriptions: str | Iterable[str] = (),
        labels: Mapping[str, str] | None = None,
        version: str | None = None,
        models: str | os.PathLike[str] | None = None,
        admin: bool = False,
    ) -> None:
        self.name = name
        self._registration = {
            "agent_id": name,
            "description": description,
            "capabilities": names(capabilities),
            "roles": names(roles),
            "subscriptions": names(subscriptions),
            "labels": labels and dict(labels),
            "max_concurrency": concurrency,
            "version": version,
            "ttl_seconds": timeout,
            "max_retries": retries,
            "admin": admin,
        }
        self._voice = {"model": model, "system": system, "models": models and os.fspath(models)}
        self._handlers: dict[str | None, Handler] = {}
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            self.tool(tool)

    def handler(self, function: F) -> F:
        """Handles every type of message that has no handler of its own.

        It takes `(task)`, or `(task, payload: SomeType)`, and returns the result or a `Completion`. An `async def`
        gets a `Task`. A plain `def` gets a `BlockingTask`, and a thread of its own.
        """
        return self._add(None, function)

    def on(self, type: str) -> Callable[[F], F]:
        """As `handler`, for messages of one type."""
        if not isinstance(type, str):
            raise TypeError('name the type, as in @agent.on("tool_call"), or use @agent.handler')
        return lambda function: self._add(type, function)

    def _add(self, type: str | None, function: F) -> F:
        self._handlers[type] = Handler(function)
        return function

    @overload
    def tool(self, function: F, /) -> F: ...

    @overload
    def tool(
        self, /, *, name: str | None = None, read_only: bool = False, remote: bool = False
    ) -> Callable[[F], F]: ...

    def tool(
        self, function: F | None = None, /, *, name: str | None = None, read_only: bool = False, remote: bool = False
    ) -> Any:
        """Makes a function a tool. The model sees its docstring, and a schema made from its annotations.

        Unless it is `read_only`, a retry cannot call it with new arguments in place of an earlier attempt's call.
        A `remote` one only describes the capability of its name, which another agent offers.
        """

        def add(function: F) -> F:
            tool = Tool(function, name, read_only, remote)
            self._tools[tool.name] = tool
            return function

        return add if function is None else add(function)

    def _declaration(self, token_of: Callable[[Function], int]) -> Object:
        handlers = {type: token_of(handler) for type, handler in self._handlers.items()}
        tools = [
            {**tool.declaration(), "function": None if tool.is_remote else token_of(tool)}
            for tool in self._tools.values()
        ]
        otherwise = handlers.pop(None, None)
        return {
            "registration": self._registration,
            "by_type": handlers,
            "otherwise": otherwise,
            "tools": tools,
            **self._voice,
        }
