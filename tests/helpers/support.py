"""Real processes for tests to drive."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

COMMAND = [sys.executable, "-m", "gemmsmith"]


def environment(**extra):
    """Without the user's own settings."""
    return {key: value for key, value in os.environ.items() if not key.startswith("GEMMSMITH_")} | extra


def gemmsmith(*arguments, cwd=None, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd, env=environment(**variables))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(check, timeout=60):
    """Polls until `check` gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


@dataclass
class Server:
    url: str
    data_dir: Path
    http: httpx.Client


@contextmanager
def running_server(data_dir, *arguments, **variables):
    port = free_port()
    command = [*COMMAND, "serve", "--port", str(port), "--data-dir", str(data_dir), *arguments]
    process = subprocess.Popen(command, env=environment(**variables), stdout=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180) as http:

            def answers():
                assert process.poll() is None, "the server stopped"
                try:
                    return http.get("/healthz").is_success
                except httpx.TransportError:
                    return False

            eventually(answers, 120)
            yield Server(f"http://127.0.0.1:{port}", data_dir, http)
    finally:
        process.terminate()
        process.wait(60)
