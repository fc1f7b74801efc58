"""Sentry: removes payloads from error events.

By default Sentry records the local variables of each stack frame and the parameters of each query.
"""

from functools import cache
from typing import Any

from sentry_sdk.scope import add_global_event_processor

_PACKAGE_PREFIX = "midaz_streaming."
_TABLE_PREFIX = "midaz_streaming_"
# These modules wrap the project's own calls, and pass no payload to the frames below them.
_WRAPPER_MODULE_PREFIXES = tuple(
    _PACKAGE_PREFIX + name for name in ("asgi", "capture.unit_of_work", "contrib.", "orm.")
)
# This one calls the payload hook.
_SAVEPOINT_MODULE = _PACKAGE_PREFIX + "orm.connections"


@cache
def install_integration() -> None:
    """Register the event processor. It works before or after `sentry_sdk.init()`."""
    add_global_event_processor(_remove_payloads)


def _remove_payloads(event: Any, hint: Any) -> Any:
    _remove_query_parameters(event.get("breadcrumbs") or {})
    for name in ("exception", "threads"):
        entries = (event.get(name) or {}).get("values") or ()
        stacks = [(entry.get("stacktrace") or {}).get("frames") or [] for entry in entries]
        _remove_variables(stacks)
    return event


def _remove_query_parameters(breadcrumbs: dict[str, Any]) -> None:
    for breadcrumb in breadcrumbs.get("values") or ():
        is_query = breadcrumb.get("category") == "query"
        if is_query and _TABLE_PREFIX in (breadcrumb.get("message") or ""):
            breadcrumb.pop("data", None)


def _remove_variables(stacks: list[list[dict[str, Any]]]) -> None:
    """Remove the variables of this package's frames, and of the frames that it passes payloads to.

    `stacks` has one stack for each exception of a chain, with the outermost frame first. A stack
    that begins below this package, such as the database driver's, loses all of its variables.
    """
    has_payloads = any(_handles_payloads(frame) for frames in stacks for frame in frames)
    for frames in stacks:
        is_private = has_payloads and not any(map(_handles_payloads, frames))
        for frame in frames:
            is_private = is_private or _handles_payloads(frame)
            if is_private or (frame.get("module") or "").startswith(_PACKAGE_PREFIX):
                frame.pop("vars", None)


def _handles_payloads(frame: dict[str, Any]) -> bool:
    module = frame.get("module") or ""
    if module == _SAVEPOINT_MODULE:
        return True
    return module.startswith(_PACKAGE_PREFIX) and not module.startswith(_WRAPPER_MODULE_PREFIXES)
