"""A project whose settings name the backend, and whose environment names the real broker."""

from tests.settings import *  # noqa: F403

STREAMING_BACKEND = "kafka"
