"""Metrics and traces through the OpenTelemetry API. Without that package, they are no-ops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any

lazy from opentelemetry import metrics, trace
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

lazy from midaz_streaming.contract.event import Event

NAME = "midaz_streaming"
AVAILABLE = bool(find_spec("opentelemetry") and find_spec("opentelemetry.trace"))


def increment_counter(name: str, amount: int = 1, **labels: str) -> None:
    """Add `amount` to the series of the counter `name` that has `labels`."""
    if AVAILABLE:
        _get_counter(name).add(amount, labels)


def record_emit_durations(topic: str, outcome: str, durations: Sequence[float]) -> None:
    """Record sends whose `outcome` is `produced` or `failed`, and their `durations` in seconds."""
    increment_counter(
        "streaming_emitted_total", len(durations), topic=topic, operation="send", outcome=outcome
    )
    if AVAILABLE:
        record_value = _get_histogram("streaming_emit_duration_ms").record
        labels = {"topic": topic, "outcome": outcome}
        for seconds in durations:
            record_value(seconds * 1000, labels)


def register_gauge(
    name: str, read_values: Callable[[], dict[str, float]], label: str = "database"
) -> None:
    """At each collection, report the numbers that `read_values` returns by value of `label`."""
    if not AVAILABLE:
        return

    def observe_values(options: object) -> Iterator[metrics.Observation]:
        for label_value, value in read_values().items():
            yield metrics.Observation(value, {label: label_value})

    metrics.get_meter(NAME).create_observable_gauge(name, [observe_values])


def get_trace_headers() -> dict[str, str]:
    """Return `traceparent` and `tracestate` if a trace is active."""
    headers: dict[str, str] = {}
    if AVAILABLE:
        _get_propagator().inject(headers)
    return headers


def start_handler_span(events: Sequence[Event], group: str) -> AbstractContextManager[object]:
    """Return a span that continues the trace of one event, or links to the traces of a batch."""
    if AVAILABLE and any("traceparent" in event.headers for event in events):
        return _start_process_span(events, group)
    return nullcontext()


@contextmanager
def _start_process_span(events: Sequence[Event], group: str) -> Iterator[None]:
    """Follow OpenTelemetry's semantic conventions for messaging spans."""
    contexts = [
        _get_propagator().extract(event.headers)
        for event in events
        if "traceparent" in event.headers
    ]
    parent, linked_contexts = (contexts[0], []) if len(events) == 1 else (None, contexts)
    attributes = _build_span_attributes(events, group)
    destination = attributes.get("messaging.destination.name", "")
    with trace.get_tracer(NAME).start_as_current_span(
        f"process {destination}".strip(),
        context=parent,
        kind=trace.SpanKind.CONSUMER,
        attributes=attributes,
        links=[
            trace.Link(trace.get_current_span(context).get_span_context())
            for context in linked_contexts
        ],
        # Both would record the exception's message, which can quote the payload.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except BaseException as error:
            span.set_status(trace.StatusCode.ERROR)
            span.set_attribute("error.type", type(error).__qualname__)
            raise


def _build_span_attributes(events: Sequence[Event], group: str) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {
        "messaging.system": "kafka",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.consumer.group.name": group,
    }
    event = events[0]
    if all(other.topic == event.topic for other in events):
        attributes["messaging.destination.name"] = event.topic
    if len(events) > 1:
        return attributes | {"messaging.batch.message_count": len(events)}
    attributes |= {"messaging.message.id": event.id, "cloudevents.event_type": event.type}
    if event.partition is not None and event.offset is not None:
        attributes["messaging.destination.partition.id"] = str(event.partition)
        attributes["messaging.kafka.offset"] = event.offset
    return attributes


@cache
def _get_counter(name: str) -> metrics.Counter:
    return metrics.get_meter(NAME).create_counter(name)


@cache
def _get_histogram(name: str) -> metrics.Histogram:
    return metrics.get_meter(NAME).create_histogram(name)


@cache
def _get_propagator() -> Any:
    return TraceContextTextMapPropagator()
