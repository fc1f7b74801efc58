"""TLS contexts for webhooks that have a client certificate or a private CA."""

import secrets
import ssl
from functools import lru_cache
from tempfile import NamedTemporaryFile

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from django.core.exceptions import ValidationError

_PEM = serialization.Encoding.PEM


@lru_cache(maxsize=256)
def build_tls_context(
    client_certificate: str, client_key: str, ca_certificate: str
) -> ssl.SSLContext:
    """Build a context from PEM text, or raise `ValidationError`, keyed by field.

    Args:
        client_certificate: The certificate to present and its intermediates, or "".
        client_key: That certificate's private key, without a passphrase, or "".
        ca_certificate: The certificates to trust in place of the system's, or "".
    """
    trusted_pem = None
    if ca_certificate:
        trusted_pem = _normalize_certificates("ca_certificate", ca_certificate).decode()
    context = ssl.create_default_context(cadata=trusted_pem)
    if client_certificate or client_key:
        _load_client_certificate(context, client_certificate, client_key)
    return context


def _normalize_certificates(field_name: str, text: str) -> bytes:
    if "PRIVATE KEY" in text:
        raise ValidationError({field_name: "This holds a private key. Give only certificates."})
    try:
        certificates = x509.load_pem_x509_certificates(text.encode())
    except ValueError, x509.InvalidVersion:
        message = "Give a certificate in PEM format, starting with -----BEGIN CERTIFICATE-----."
        raise ValidationError({field_name: message}) from None
    return b"".join(certificate.public_bytes(_PEM) for certificate in certificates)


def _load_client_certificate(context: ssl.SSLContext, certificate: str, key: str) -> None:
    chain_pem = _normalize_certificates("client_certificate", certificate)
    try:
        private_key = serialization.load_pem_private_key(key.encode(), password=None)
    except TypeError, ValueError, UnsupportedAlgorithm:
        message = "Give the certificate's private key in PEM format, without a passphrase."
        raise ValidationError({"client_key": message}) from None
    # `ssl` loads keys only from files, so the key is written under a single-use password.
    password = secrets.token_hex(32).encode()
    key_pem = private_key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
    )
    with NamedTemporaryFile(delete_on_close=False) as file:
        file.write(chain_pem + key_pem)
        file.close()
        try:
            context.load_cert_chain(file.name, password=password)
        except ssl.SSLError as error:
            message = f"The key and the certificate cannot be used together: {error.reason}."
            raise ValidationError({"client_key": message}) from None
