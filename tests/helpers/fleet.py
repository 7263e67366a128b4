"""A fleet of real processes on one database, each in a process group of its own, as if on a host of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
from support import COMMAND, environment, eventually, free_port


class Host:
    def __init__(self, command, folder, **variables):
        self._command, self._environment = command, environment(GEMMSMITH_DATA_DIR=str(folder), **variables)
        self.log = folder.with_suffix(".log")
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._environment, stderr=log, start_new_session=True)

    def kill(self):
        """As a power cut would."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def terminate(self):
        self.process.terminate()
        return self.process.wait(60)

    def workers(self):
        """The ids of the worker processes."""
        return [pid for pid in children(self.process.pid) if b"spawn_main" in _read(f"/proc/{pid}/cmdline")]


def children(pid):
    fields = ((path.parent.name, _read(path).rpartition(b")")[2].split()) for path in Path("/proc").glob("[0-9]*/stat"))
    return [int(child) for child, stat in fields if stat and int(stat[1]) == pid]


def _read(path):
    with suppress(FileNotFoundError, ProcessLookupError):  # it has just exited
        return Path(path).read_bytes()
    return b""


class Fleet:
    def __init__(self, folder, database_url):
        self._folder, self.database_url, self.hosts, self.urls, self.headers = folder, database_url, [], [], {}

    def __enter__(self):
        self._http = httpx.Client(timeout=180)
        return self

    def __exit__(self, *_):
        self._http.close()
        for host in self.hosts:
            host.kill()

    def add(self, command):
        self.hosts.append(
            Host(command, self._folder / f"host{len(self.hosts)}", GEMMSMITH_DATABASE_URL=self.database_url)
        )
        return self.hosts[-1]

    def add_api(self, arguments=("serve", "--no-workers"), program=COMMAND):
        port = free_port()
        self.urls.append(f"http://127.0.0.1:{port}")
        return self.add([*program, *arguments, "--port", str(port)])

    def add_gpu(self, name="Stand-in H100", **runner_options):
        script = Path(__file__).with_name("stand_in.py")
        return self.add([sys.executable, script, name, str(len(self.hosts)), json.dumps(runner_options)])

    def host_of(self, worker_id):
        return self.hosts[int(worker_id.rpartition("-")[2])]

    def answers(self, url):
        with suppress(httpx.TransportError):
            return self._http.get(f"{url}/healthz").is_success
        return False

    def request(self, method, path, **options):
        """Tries each API process in turn, as a load balancer would, until one answers."""

        def attempt():
            self.urls.append(self.urls.pop(0))
            with suppress(httpx.TransportError):
                response = self._http.request(method, self.urls[0] + path, headers=self.headers, **options)
                return response.status_code != 503 and response

        response = eventually(attempt, 180)
        assert response.is_success, response.text
        return response

    def get(self, path, **parameters):
        return self.request("GET", path, params=parameters).json()

    def submit(self, workload, trials, **options):
        body = {"workload": workload, "arch": "sm_90", "budget": {"trials": trials}} | options
        return self.request("POST", "/v1/jobs", json=body).json()["id"]

    def trials(self, job_id):
        return self.get(f"/v1/jobs/{job_id}/trials")["items"]

    def ended(self, job_id):
        return self.get(f"/v1/jobs/{job_id}", wait=150)
