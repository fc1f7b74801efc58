"""The Django app configuration."""

from django.apps import AppConfig


class MidazStreamingConfig(AppConfig):
    name = "midaz_streaming"
    verbose_name = "Midaz streaming"

    def ready(self) -> None:
        # Not a lazy import: Django inspects this module's attributes before it can load models.
        from midaz_streaming.startup import initialize_app

        initialize_app()
