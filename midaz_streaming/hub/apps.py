"""The hub's entry point."""

from importlib.util import find_spec

from django.apps import AppConfig
from django.core.exceptions import ImproperlyConfigured

_REQUIRED_MODULES = ("aiohttp", "boto3", "cryptography", "ninja")


class HubConfig(AppConfig):
    name = "midaz_streaming.hub"
    label = "midaz_streaming_hub"
    verbose_name = "Midaz streaming hub"

    def __init__(self, *args: object) -> None:
        # Before the models are imported, since they need `cryptography`.
        if missing_modules := [name for name in _REQUIRED_MODULES if not find_spec(name)]:
            raise ImproperlyConfigured(
                f"midaz_streaming.hub needs {', '.join(missing_modules)}: install the [hub] extra."
            )
        super().__init__(*args)  # type: ignore[arg-type]

    def ready(self) -> None:
        # Django inspects this module before the models load, which would resolve a lazy import.
        from midaz_streaming.hub.startup import configure_hub

        configure_hub()
