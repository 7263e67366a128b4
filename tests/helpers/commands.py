"""Commands that take the service in the test's process for their server."""

import shlex
from contextlib import nullcontext

import pytest
from typer.testing import CliRunner

from gemmsmith import Client
from gemmsmith.service.cli import app
from gemmsmith.service.cli.options import Connection


@pytest.fixture
def command(api, tmp_path, monkeypatch):
    """Runs a command against `api`, whose jobs run as they are submitted."""
    client = Client("http://localhost", transport=api.http._transport)
    submit, runner = client.submit, {}

    def submit_and_run(*arguments, **options):
        return client.job(api.run(submit(*arguments, **options).id, api.tuners.of(**runner))["id"])

    def run(line, headers=None, **runner_options):
        runner.update(runner_options)
        client._http.headers.update(headers or {})
        result = CliRunner().invoke(app, [*shlex.split(line), "--server", "http://localhost"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(client, "submit", submit_and_run)
    monkeypatch.setattr(Connection, "open", lambda self, workers: nullcontext(client))
    return run
