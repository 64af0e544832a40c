"""An embedded, durable message bus for teams of LLM agents, with record and replay."""

import importlib

# Even `typing` takes longer to import than most commands take to run.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from ._api import *
else:

    def __getattr__(name: str) -> object:
        """Loads the API on first use, so that the command starts without it."""
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("._api", __name__)
            globals().update({export: getattr(api, export) for export in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return list({*__getattr__("__all__"), *globals()})
