"""A real Redis and a real Ray on the loopback address."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile

import pytest

from benchmarks.watching import wait_for


def needs(what, present):
    """CI installs everything, so there a missing program is a failure."""
    if not present:
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(f"needs {what}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, *options, tls=False):
        needs("redis-server", shutil.which("redis-server"))
        self.port = free_port()
        self.address, self._folder = f"127.0.0.1:{self.port}", tempfile.TemporaryDirectory()
        ports = ["--port", "0", "--tls-port", str(self.port)] if tls else ["--port", str(self.port)]
        self._command = ["redis-server", "--bind", "127.0.0.1", *ports, "--save", "", *options]
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            self._command, cwd=self._folder.name, stdout=subprocess.DEVNULL
        )
        wait_for(self._listens, 20)

    def _listens(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def client(self):
        import redis

        return redis.Redis("127.0.0.1", self.port)

    def kill(self):
        self._process.kill()
        self._process.wait()
