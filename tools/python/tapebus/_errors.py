"""What calls raise, and what handlers raise to say how they failed."""

from collections.abc import Iterator


class Error(Exception):
    """A call to the bus did not succeed. `code` is the stable word for why."""

    def __init__(self, message: str, code: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after


class Invalid(Error, ValueError):
    """The input is malformed, or past a limit."""


class Conflict(Error):
    """The call contradicts what is stored, such as a known id with another payload."""


class NotFound(Error, LookupError):
    """What the call names does not exist, or is not the caller's to see."""


class Forbidden(Error, PermissionError):
    """The caller may not do this, or its token is not valid."""


class Timeout(Error, TimeoutError):
    """A request or a signal took too long."""


class Busy(Error):
    """Too much is unfinished. Try again after `retry_after` seconds."""


class Failed(Error):
    """The awaited message is dead or cancelled. `code` says how."""


class LeaseLost(Error):
    """The attempt is over, and the message may be with another agent: drop the work."""


class StorageError(Error, OSError):
    """The disk or the connection failed, or the directory is held or damaged."""


class Closed(Error):
    """The bus was closed."""


class Parked(BaseException):
    """Unwinds a handler whose message now waits for a signal. Like cancellation, let it pass."""


class Failure(Exception):
    """Fails the attempt, as any exception does, and may ask for a least wait before the next."""

    def __init__(self, message: object = "", *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Permanent(Failure):
    """A failure that no retry would mend. The message is dead at once."""


class Unstorable(Permanent):
    """The work was done, but its result is no JSON."""


class Unavailable(Failure):
    """An outage, such as no connection, a 429 or a 5xx. It costs no attempt."""


_FAILURES: dict[str, type[Failure]] = {"failure": Failure, "permanent": Permanent, "unavailable": Unavailable}
_ERRORS: dict[str, type[Error]] = {
    **dict.fromkeys(["invalid", "too_large"], Invalid),
    **dict.fromkeys(["conflict", "stale_context", "deadlock"], Conflict),
    **dict.fromkeys(["forbidden", "unauthorized"], Forbidden),
    **dict.fromkeys(["io", "disk_full", "held", "corrupt", "newer_format", "stopped", "outcome_unknown"], StorageError),
    "timeout": Timeout,
    "not_found": NotFound,
    "busy": Busy,
    "lease_lost": LeaseLost,
    "closed": Closed,
}
# The common SDKs' and HTTP clients' names for a server that cannot be reached.
_UNREACHABLE = {
    "ConnectionRefusedError",
    "APIConnectionError",
    "ConnectError",
    "ClientConnectorError",
    "ConnectTimeout",
    "ConnectionTimeoutError",
    "socket.gaierror",
    # Python's own of this name covers a broken pipe too.
    "requests.ConnectionError",
}
# These pass for one of those, but come after the request was sent, so it may have had its effect.
_CUT_OFF = {"APITimeoutError", "urllib3.ProtocolError", "urllib3.ReadTimeoutError"}


def exception(code: str, message: str, retry_after: float | None = None) -> BaseException:
    if code == "parked":
        return Parked(message)
    if code in _FAILURES:
        return _FAILURES[code](message, retry_after=retry_after)
    kind = _ERRORS.get(code, Failed if code.startswith("failed:") else Error)
    return kind(message, code.removeprefix("failed:"), retry_after)


def _causes(error: BaseException) -> Iterator[BaseException]:
    """An exception and those that it wraps. One that was only being handled is no cause: a fallback's bug is a bug."""
    seen = set()
    link: object = error
    while isinstance(link, BaseException) and id(link) not in seen:
        seen.add(id(link))
        yield link
        # Whoever raised one of ours has already said what it is.
        if isinstance(link, Failure | Error):
            return
        link = link.__cause__ or next(iter(link.args), None)


def _is_unreachable(error: BaseException) -> bool:
    # The innermost knows best.
    for cause in reversed(list(_causes(error))):
        kinds = type(cause).__mro__
        names = {kind.__name__ for kind in kinds} | {
            f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in kinds
        }
        if names & (_UNREACHABLE | _CUT_OFF):
            return not names & _CUT_OFF
    return False


def _http_answer(error: BaseException) -> tuple[int | None, object]:
    """The status and the headers that an exception or a cause of it carries."""
    for cause in _causes(error):
        holders = (cause, getattr(cause, "response", None))
        for status in (getattr(holder, name, None) for holder in holders for name in ("status_code", "status")):
            if isinstance(status, int) and 100 <= status < 600:
                return status, getattr(holders[1], "headers", None) or getattr(cause, "headers", None)
    return None, None


def describe(error: BaseException) -> dict[str, object]:
    """What the harness needs to know of an exception, to decide on a retry."""
    status, headers = _http_answer(error)
    text = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
    return {
        "error": text.encode(errors="backslashreplace").decode(),
        "retry": not isinstance(error, Permanent | Invalid),
        "unstorable": isinstance(error, Unstorable),
        "unavailable": isinstance(error, Unavailable) or _is_unreachable(error),
        "retry_after": error.retry_after if isinstance(error, Failure) else None,
        "status": status,
        "headers": {str(name).lower(): str(value) for name, value in getattr(headers, "items", tuple)()},
    }
