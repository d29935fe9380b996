"""Running Ollama on an export, in a server of the test's own."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

INSTALLED = shutil.which("ollama")
needs_ollama = pytest.mark.skipif(not INSTALLED, reason="it needs Ollama")

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    address: str
    environment: dict

    def run(self, *arguments):
        done = subprocess.run(
            ["ollama", *arguments],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    def create(self, name, modelfile):
        """As a user does it, so that Ollama's own parser reads the Modelfile."""
        self.run("create", name, "-f", modelfile)

    def post(self, endpoint, **fields):
        body = json.dumps({"stream": False, **fields}).encode()
        try:
            with _DIRECT.open(f"http://{self.address}/api/{endpoint}", body, 300) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"Ollama answered: {error.read().decode()}") from None

    def prompt(self, name, messages, **fields):
        """The text that Ollama builds from a chat."""
        answer = self.post("chat", model=name, messages=messages, _debug_render_only=True, **fields)
        return answer["_debug_info"]["rendered_template"]


@contextmanager
def serve(folder):
    """A server on a free loopback port, which keeps its models, keys and log in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "OLLAMA_HOST": address,
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "1",
    }
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["ollama", "serve"], env=environment, stdout=output, stderr=output
        )
    try:
        while b"Listening on" not in log.read_bytes():
            assert process.poll() is None, log.read_text()[-2000:]
            time.sleep(0.05)
        yield Server(address, environment)
    finally:
        process.terminate()
        process.wait()
