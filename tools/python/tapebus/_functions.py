"""Users' handlers and tools, and how each is called."""

import inspect
import typing
from collections.abc import Awaitable, Callable
from typing import Any

from ._blocking import BlockingTask
from ._json import adapter, validated
from ._messages import Object
from ._task import Task
from ._waiting import ASYNC, BLOCKING


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", repr(function))
        self.is_async = inspect.iscoroutinefunction(inspect.unwrap(function))
        self.waiter = ASYNC if self.is_async else BLOCKING
        self.parameters = list(inspect.signature(function).parameters.values())

    def type_of(self, parameter: inspect.Parameter) -> Any:
        """Only this one annotation is evaluated: the others may name what is imported for type checkers alone."""
        if parameter.annotation is parameter.empty:
            return Any
        holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
        scope = getattr(inspect.unwrap(self.function), "__globals__", {})
        return typing.get_type_hints(holder, scope, include_extras=True)["it"]

    def arguments(self, task: Task, given: Task | BlockingTask) -> tuple[list[Any], Object]:
        raise NotImplementedError

    def call(self, task: Task) -> Awaitable[Any]:
        positional, named = self.arguments(task, task if self.is_async else BlockingTask(task))
        if self.is_async:
            running: Awaitable[Any] = self.function(*positional, **named)
            return running
        return ASYNC.run(lambda: self.function(*positional, **named))


class Handler(Function):
    """Takes the task, and may take the payload as a type."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # A default with no annotation is how a lambda binds a variable.
        taken = [it for it in self.parameters if it.default is it.empty or it.annotation is not it.empty]
        if not taken or any(parameter.default is parameter.empty for parameter in taken[2:]):
            raise TypeError(f"handler {self.name} must take (task) or (task, payload)")
        self.payload_type = self.type_of(taken[1]) if len(taken) > 1 else None

    def arguments(self, task: Task, given: Task | BlockingTask) -> tuple[list[Any], Object]:
        if self.payload_type is None:
            return [given], {}
        if self.payload_type is Any:
            return [given, task.payload], {}
        return [given, validated(self.payload_type, task._own.payload(), "payload")], {}


class Tool(Function):
    """Its parameters are the model's arguments, but for one that takes the task."""

    def __init__(self, function: Callable[..., Any], name: str | None, read_only: bool, is_remote: bool) -> None:
        from pydantic import ConfigDict, Field, create_model

        super().__init__(function)
        self.name, self.read_only, self.is_remote = name or self.name, read_only, is_remote
        self.task_parameter: str | None = None
        fields: Object = {}
        for parameter in self.parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"tool {self.name}: a model cannot give {parameter}")
            kind = self.type_of(parameter)
            if any(it in (Task, BlockingTask) for it in (kind, *typing.get_args(kind))) or (
                kind is Any and parameter.name == "task"
            ):
                self.task_parameter = parameter.name
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            # Under an alias, a parameter can have a name that pydantic keeps for itself.
            fields[f"of_{parameter.name}"] = (typing.Annotated[kind, Field(alias=parameter.name)], default)
        self.model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    def declaration(self) -> Object:
        return {
            "name": self.name,
            "description": inspect.getdoc(self.function) or "",
            "parameters": adapter(self.model).json_schema(),
            "read_only": self.read_only,
        }

    def arguments(self, task: Task, given: Task | BlockingTask) -> tuple[list[Any], Object]:
        fields = validated(self.model, task._own.arguments(), "arguments")
        named = {name.removeprefix("of_"): value for name, value in fields}
        return [], named if self.task_parameter is None else {**named, self.task_parameter: given}
