"""Runs a broker for development, until Ctrl-C."""

import shlex
import signal
import sys

from tests.servers import Kafka, MissingProgramError

signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with Kafka() as kafka:
        print(
            f"Apache Kafka is up; Ctrl-C stops it and deletes its data.\n\n"
            f"export STREAMING_BROKERS={kafka.address}"
        )
        print("\nOr, with TLS and SCRAM:\n")
        for name, value in kafka.build_secure_settings().items():
            print(f"export {name}={shlex.quote(value)}", flush=True)
        kafka.process.wait()
except MissingProgramError as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    pass
