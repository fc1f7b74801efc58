"""The hub's part of `streaming_status`."""

from django.db import router

from midaz_streaming.formatting import format_count
from midaz_streaming.hub import catch_up, encryption
from midaz_streaming.hub.models import Subscription
from midaz_streaming.ops.extensions import Problem


def find_problems() -> list[Problem]:
    """Return the problems that make deliveries wait through no fault of their endpoints."""
    if errors := encryption.check_keys():
        return [Problem(errors[0].msg, "Set STREAMING_HUB_ENCRYPTION_KEYS.")]
    using = router.db_for_write(Subscription)
    problems = []
    subscriptions = Subscription.objects.using(using).order_by("id")
    undecryptable_ids = [row.id for row in subscriptions if not row.is_decrypted]
    if undecryptable_ids:
        problems.append(
            Problem(
                "No key in STREAMING_HUB_ENCRYPTION_KEYS decrypts "
                f"{format_count(len(undecryptable_ids), 'subscription')} (the first is "
                f"#{undecryptable_ids[0]}), so their deliveries wait.",
                "Add the key that encrypted them to STREAMING_HUB_ENCRYPTION_KEYS.",
            )
        )
    for failed in catch_up.filter_unfinished(using).exclude(last_error="")[:10]:
        problems.append(
            Problem(
                f"The catch-up of subscription #{failed.pk} fails, so its deliveries wait: "
                f"{failed.last_error}",
                "Fix the cause, or cancel the catch-up on the subscription's page.",
            )
        )
    return problems
