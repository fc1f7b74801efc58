"""Secrets, message ids and signatures of the Standard Webhooks specification."""

import hmac
import secrets
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b

_SECRET_PREFIX = "whsec_"


def generate_secret() -> str:
    """Return a new random signing secret."""
    return _SECRET_PREFIX + b64encode(secrets.token_bytes(32)).decode()


def compute_message_id(source: str, event_id: str) -> str:
    """Return the `webhook-id` of the event that `source` and `event_id` identify."""
    return "msg_" + blake2b(f"{source}\n{event_id}".encode(), digest_size=16).hexdigest()


def build_signature_headers(
    message_id: str, body: bytes, signing_secrets: Sequence[str]
) -> dict[str, str]:
    """Return the `webhook-*` headers of a request, with one signature for each secret."""
    timestamp = str(int(time.time()))
    content = f"{message_id}.{timestamp}.".encode() + body
    signatures = []
    for secret in signing_secrets:
        signer = _create_signer(secret).copy()
        signer.update(content)
        signatures.append(f"v1,{b64encode(signer.digest()).decode()}")
    return {
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(signatures),
    }


@lru_cache(maxsize=4096)  # Initializing an HMAC takes longer than signing a body.
def _create_signer(secret: str) -> hmac.HMAC:
    return hmac.new(b64decode(secret.removeprefix(_SECRET_PREFIX)), digestmod="sha256")
