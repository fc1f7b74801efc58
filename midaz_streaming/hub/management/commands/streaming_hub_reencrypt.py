from typing import Any

from django.core.management.base import CommandError
from django.db import router

from midaz_streaming.formatting import format_count
from midaz_streaming.hub.key_rotation import rotate_keys
from midaz_streaming.hub.models import Subscription
from midaz_streaming.management.base import StreamingCommand


class Command(StreamingCommand):
    help = "Encrypt the hub's stored values under the first key of STREAMING_HUB_ENCRYPTION_KEYS."

    def handle(self, *args: Any, **options: Any) -> None:
        counts = rotate_keys(router.db_for_write(Subscription))
        self.write_line(f"Encrypted {format_count(counts.rotated, 'value')} under the newest key.")
        if counts.undecryptable:
            raise CommandError(
                "No key in STREAMING_HUB_ENCRYPTION_KEYS decrypts "
                f"{format_count(counts.undecryptable, 'value')}. Add the missing key, and run "
                "this again."
            )
