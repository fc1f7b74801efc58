"""The handlers of this service, and the selection of an event's handlers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from django.db.transaction import Atomic

from midaz_streaming.conf import conf, parsers
from midaz_streaming.contract import catalog, headers
from midaz_streaming.exceptions import StreamingError
lazy from midaz_streaming.contract.event import Event

GENERATOR_MESSAGE = (
    "A handler can't contain yield, because calling a generator does not run its body."
)


class DeadLetter(StreamingError):
    """Raise it in a handler to dead-letter the event at once, when no retry could help."""


@dataclass(frozen=True)
class Handler:
    """A registered function, with the arguments of its `@handler`."""

    function: Callable[[Any], object]
    patterns: tuple[str, ...]
    source: str | None
    version: int | None
    batch: bool
    # It forwards events unparsed, so its batches mix tenants and it runs in no tenant context.
    forwards: bool = False


class HandlerRegistry:
    """The handlers of one consumer group."""

    def __init__(self) -> None:
        self.handlers: list[Handler] = []
        # The cache is bounded, because its keys come from the network.
        self._match_cached = lru_cache(maxsize=1024)(self._match_handlers)

    def handler[F: Callable[..., Any]](
        self, *keys: str, source: str | None = None, version: int | None = 1, batch: bool = False
    ) -> Callable[[F], F]:
        """Return a decorator that runs a function once for each matching event.

        Args:
            *keys: Event keys such as `transaction.posted`, or patterns such as `transaction.*`.
            source: The only producer whose events match. By default, all producers do.
            version: The major schema version that matches, or `None` for any.
            batch: Whether the function takes a list of one tenant's events instead of one event.
        """
        if not keys or callable(keys[0]):
            raise TypeError('Name the events to handle, as in @handler("transaction.posted").')
        patterns = tuple(map(catalog.normalize_pattern, keys))
        try:
            source = None if source is None else parsers.parse_source(source)
        except ValueError as error:
            raise ValueError(f"A handler's source {error}.") from None
        if version is not None and type(version) is not int:
            raise TypeError(
                "A handler's version is a whole number: the schema's major version, such as 2 for "
                "2.1.0."
            )

        def register_function(function: F) -> F:
            _validate_function(function)
            self.handlers.append(Handler(function, patterns, source, version, batch))
            self._match_cached.cache_clear()
            return function

        return register_function

    def list_sources(self) -> tuple[str, ...]:
        """Return `STREAMING_CONSUMER_APPS`, or else the sources that the handlers name."""
        named_sources = dict.fromkeys(handler.source for handler in self.handlers if handler.source)
        return conf.consumer_apps or tuple(named_sources)

    def find_handlers(self, event: Event) -> tuple[Handler, ...]:
        """Return the handlers that match the source, key and major version of `event`."""
        return self._match_cached(event.source, event.key, event.schema_version)

    def matches_any_version(self, event: Event) -> bool:
        """Whether a handler matches the source and key of `event`, whatever its version."""
        return bool(self._match_cached(event.source, event.key, None))

    def _match_handlers(self, source: str, key: str, version: str | None) -> tuple[Handler, ...]:
        handlers_by_function = {
            handler.function: handler
            for handler in self.handlers
            if handler.source in (None, source)
            and (version is None or handler.version in (None, headers.get_major_version(version)))
            and catalog.matches_patterns(key, handler.patterns)
        }
        return tuple(handlers_by_function.values())


def _validate_function(function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(GENERATOR_MESSAGE)
    if _is_atomic_coroutine(inspect.unwrap(function, stop=_is_atomic_coroutine)):
        raise TypeError(
            f"Remove @transaction.atomic from the async handler {function.__qualname__}. Django "
            "can't enter it in a coroutine, and every handler already runs in a transaction."
        )


def _is_atomic_coroutine(function: Callable[..., Any]) -> bool:
    """Whether `function` is the wrapper that `@transaction.atomic` puts around an `async def`."""
    if not (inspect.iscoroutinefunction(function) and hasattr(function, "__wrapped__")):
        return False
    closure_values = inspect.getclosurevars(function).nonlocals.values()
    return any(isinstance(value, Atomic) for value in closure_values)


registry = HandlerRegistry()
handler = registry.handler
