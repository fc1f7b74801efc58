"""The manifest of docs/kubernetes.md, with its container run as a local process."""

from contextlib import suppress
from urllib.request import urlopen

import pytest
import yaml

from tests.manual import read_code
from tests.servers import find_free_port, wait_until


@pytest.mark.slow
def test_manifest_command_answers_its_probes_and_stops_on_sigterm(processes, stream, kafka):
    [manifest] = read_code("kubernetes.md", "yaml")
    deployment = yaml.safe_load(manifest.replace("8081", str(find_free_port())))
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    kafka.create_topic(stream.topic)
    _python, _script, *arguments = container["command"]
    process = processes.start_command(
        *arguments, STREAMING_CONSUMER_GROUP=stream.source, STREAMING_CONSUMER_APPS=stream.source
    )

    def get_probe_status(name):
        url = "http://127.0.0.1:{port}{path}".format(**container[name]["httpGet"])
        with suppress(OSError), urlopen(url) as response:
            return response.status

    wait_until(lambda: get_probe_status("startupProbe") == 200, 60, 0.2)
    assert get_probe_status("livenessProbe") == 200
    process.stop()
