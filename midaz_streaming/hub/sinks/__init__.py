"""The kinds of endpoint that a subscription can have, and their registry."""

from django.utils.module_loading import import_string

from midaz_streaming.hub.sinks.base import Message, Result, SendContext, Sink, UnknownSink

__all__ = ["Message", "Result", "SendContext", "Sink", "register_sink"]

WEBHOOK = "webhook"
PULL = "pull"
_MAX_NAME_LENGTH = 16

# The label and the class of each sink. Paths keep aiohttp and boto3 out of start-up.
_registry: dict[str, tuple[str, type[Sink] | str]] = {
    WEBHOOK: ("Webhook", f"{__name__}.webhook.WebhookSink"),
    "eventbridge": ("EventBridge", f"{__name__}.eventbridge.EventBridgeSink"),
    "sqs": ("SQS", f"{__name__}.sqs.SqsSink"),
    PULL: ("Pull", f"{__name__}.base.PullSink"),
}


def register_sink(name: str, sink_class: type[Sink], *, label: str = "") -> None:
    """Make a sink available to subscriptions.

    Args:
        name: The value of `Subscription.sink`, of 1 to 16 characters.
        sink_class: A subclass of `Sink`.
        label: The name that the admin shows. Defaults to `name`.
    """
    if not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise ValueError(f"A sink's name must have 1 to {_MAX_NAME_LENGTH} characters: {name!r}.")
    _registry[name] = (label or name, sink_class)


def get_sink_class(name: str) -> type[Sink]:
    """Return the class that is registered as `name`, or `UnknownSink`."""
    _, sink_class = _registry.get(name, ("", UnknownSink))
    return import_string(sink_class) if isinstance(sink_class, str) else sink_class


def list_choices() -> list[tuple[str, str]]:
    """Return the choices of `Subscription.sink`."""
    return [(name, label) for name, (label, _) in _registry.items()]
