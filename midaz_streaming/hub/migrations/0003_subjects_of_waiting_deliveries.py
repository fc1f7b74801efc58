import json
import re
from typing import Any

from django.db import migrations

# `data` is the last member. Its value is skipped, since format 1 stored it even if it was not JSON.
_DATA_MEMBER = re.compile(rb',\s*"data"\s*:\s*')


def split_document(document: bytes) -> tuple[dict[str, Any], bytes]:
    """Return the attributes and the payload of a stored event. Migration 0005 uses this too."""
    envelope, *payload = _DATA_MEMBER.split(document.rstrip().removesuffix(b"}"), maxsplit=1)
    try:
        return json.loads(envelope + b"}"), b"".join(payload)
    except ValueError:
        return {}, b""


def fill_subjects(apps: Any, editor: Any) -> None:
    """Fill the subject of each undelivered row. The delivered ones expire within a week."""
    rows = apps.get_model("midaz_streaming_hub", "Delivery").objects.using(editor.connection.alias)
    undelivered = rows.filter(delivered=False, subject="").only("body").order_by("id")
    last_id = 0
    while batch := list(undelivered.filter(id__gt=last_id)[:100]):
        for row in batch:
            attributes, _ = split_document(bytes(row.body))
            row.subject = attributes.get("subject", "").encode("unicode_escape").decode()
        rows.bulk_update(batch, ["subject"])
        last_id = batch[-1].id


class Migration(migrations.Migration):
    # So that no row stays locked while hubs are running.
    atomic = False

    dependencies = [("midaz_streaming_hub", "0002_lease_holders_and_old_secrets")]

    operations = [
        migrations.RunPython(
            fill_subjects, migrations.RunPython.noop, hints={"model_name": "delivery"}
        ),
    ]
