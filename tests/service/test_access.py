"""Tokens, scopes, and what protects a server that has no token."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from fastapi.routing import iter_route_contexts
from in_process import on_sqlite, problem, serving

from gemmsmith.service.http import access
from gemmsmith.service.http.access import Policy
from gemmsmith.service.http.accounts import Connection, accounts_of
from gemmsmith.service.server.run import Server
from gemmsmith.service.store import tokens
from gemmsmith.tuner.errors import InvalidInput

# Written out, so that a new route that changes anything fails here until someone has chosen its scope.
WRITES = {
    ("POST", "/v1/imports"): "read",
    ("POST", "/v1/bundles"): "read",
    ("POST", "/v1/jobs"): "tune",
    ("POST", "/v1/models"): "tune",
    ("DELETE", "/v1/jobs/{job_id}"): "tune",
    ("POST", "/v1/kernels/{kernel_id}/revoke"): "admin",
}
OPEN = {"/healthz", "/sign-in", "/sign-out"}


def routes(api):
    found = iter_route_contexts(api.http.app.routes)
    return [(method, route.path) for route in found for method in route.methods or () if route.path not in OPEN]


def call(api, method, path, headers=None):
    return api.http.request(method, re.sub(r"\{.*?\}", "x", path), headers=headers)


@on_sqlite
def test_every_rest_route_demands_its_scope(api):
    held = {scope: api.token(scope) for scope in tokens.SCOPES}
    documented = api.http.app.openapi()["paths"]
    rest = [(method, path) for method, path in routes(api) if path in documented or path == "/openapi.json"]
    assert set(WRITES) < set(rest)
    for method, path in rest:
        needed = "read" if method in ("GET", "HEAD") else WRITES[method, path]
        for headers in (None, {"Authorization": "Bearer gms_guess"}):
            refused = call(api, method, path, headers)
            assert (refused.status_code, refused.headers["WWW-Authenticate"]) == (401, "Bearer"), path
        for scope, headers in held.items():
            enough = tokens.SCOPES.index(scope) >= tokens.SCOPES.index(needed)
            assert call(api, method, path, headers).status_code in ((200, 404, 422) if enough else (403,)), path
        if path in documented:
            assert documented[path][method.lower()]["security"] == [{"token": [needed]}]
    assert api.http.get("/healthz").json() == {"status": "ok"}


@on_sqlite
def test_every_page_demands_a_token_and_no_reader_can_post_one(api):
    reader, api.http.headers["Origin"] = api.token("read"), "http://localhost"
    pages = [(method, path) for method, path in routes(api) if not access.scope_of(method, path)]
    assert pages
    for method, path in pages:
        refused = call(api, method, path)
        assert refused.status_code == 401 or refused.headers.get("Location", "").startswith("/sign-in"), path
        if method == "POST":
            assert call(api, method, path, reader).status_code == 403, path


def test_a_token_is_stored_hashed_and_revoking_the_last_one_leaves_the_server_closed(api):
    assert api.http.get("/v1/jobs").status_code == 200
    headers = api.token("read", "ci")
    assert api.http.get("/v1/jobs", headers=headers).status_code == 200
    with api.database.transaction() as session:
        stored = session.connection().exec_driver_sql("SELECT * FROM tokens").one()
        tokens.revoke(session, "ci")
    assert headers["Authorization"].split("_", 1)[1] not in repr(stored)
    problem(api.http.get("/v1/jobs", headers=headers), 401)
    problem(api.http.get("/v1/jobs"), 401)


@on_sqlite
def test_anonymous_reads_are_reads_only(store_settings):
    with serving(store_settings, policy=Policy(anonymous_reads=True)) as api:
        api.token("admin")
        assert api.http.get("/v1/jobs").status_code == 200
        problem(api.submit(), 401)
        problem(api.http.get("/v1/jobs", headers={"Authorization": "Bearer gms_mistyped"}), 401)


@on_sqlite
def test_with_no_token_a_foreign_host_or_origin_is_refused(api):
    for host in ("localhost:8000", "127.0.0.1", "[::1]:80"):
        assert api.http.get("/v1/jobs", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80"):
        assert "Host" in problem(api.http.get("/v1/jobs", headers={"Host": host}), 403)["detail"]
    for origin in ("https://other.example", "http://localhost:1", "null"):
        headers = {"Origin": origin, "Authorization": "Bearer anything"}
        assert "Origin" in problem(api.http.post("/v1/jobs", headers=headers), 403)["detail"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can call as another account")
def test_with_no_token_only_the_servers_own_account_is_served(server):
    def curl(user, path, *options):
        words = [
            "curl",
            "-q",
            "--silent",
            "--noproxy",
            "*",
            "--write-out",
            "\n%{http_code}",
            *options,
            server.url + path,
        ]
        body, _, status = subprocess.check_output(words, user=user, text=True, cwd="/").rpartition("\n")
        return int(status), body

    revoke = "/v1/kernels/absent/revoke", "--header", "Content-Type: application/json", "--data", '{"reason": "x"}'
    sign_in = "/sign-in", "--header", f"Origin: {server.url}", "--data", "token=anything"
    calls = [["/v1/jobs"], revoke, ["/jobs"], sign_in, ["/healthz"]]
    assert [curl("root", *words)[0] for words in calls] == [200, 404, 200, 303, 200]
    assert [curl("nobody", *words)[0] for words in calls] == [401, 401, 303, 422, 200]
    assert "the server's own account" in curl("nobody", "/v1/jobs")[1]


def test_with_no_token_a_forwarded_request_is_not_the_owners(server):
    """Even if it names a connection of the owner's."""
    stream = server.http.get("/v1/jobs").raise_for_status().extensions["network_stream"]
    own = "{}:{}".format(*stream.get_extra_info("client_addr"))
    for headers in ({"X-Forwarded-For": own}, {"Forwarded": f'for="{own}"'}):
        assert "proxy" in problem(server.http.get("/v1/jobs", headers=headers), 401)["detail"]


@pytest.mark.parametrize(("host", "dialled"), [("127.0.0.1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1"), ("::1",) * 2])
def test_a_connection_has_an_account_until_its_client_closes_it(host, dialled):
    if ":" in dialled and not Path("/proc/net/tcp6").exists():
        pytest.skip("needs IPv6")
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        client = socket.create_connection((dialled, listener.getsockname()[1]))
        accepted, peer = listener.accept()
        with accepted:
            connection = Connection.between(peer[:2], accepted.getsockname()[:2])
            assert accounts_of([connection]) == {connection: os.geteuid()}
            client.close()
            assert accounts_of([connection]) == {connection: None}


@on_sqlite
def test_a_cookie_works_only_from_the_servers_own_pages(api):
    bearer = api.token("tune")
    cookie = {"Cookie": f"{access.COOKIE}={bearer['Authorization'].split()[1]}", "Host": "gemm.example"}
    problem(api.http.delete("/v1/jobs/x", headers=cookie | {"Origin": "https://gemm.example"}), 404)
    problem(api.http.delete("/v1/jobs/x", headers=cookie | {"Origin": "https://other.example"}), 403)
    problem(api.http.delete("/v1/jobs/x", headers=bearer | {"Origin": "https://other.example"}), 404)


@on_sqlite
def test_an_exposed_server_stays_closed_if_its_tokens_vanish(store_settings):
    with serving(store_settings, policy=Policy(exposed=True)) as api:
        problem(api.http.get("/v1/jobs"), 401)


@on_sqlite
def test_the_token_command_and_the_refusal_to_listen_beyond_loopback_without_one(api):
    with pytest.raises(InvalidInput, match="token create"):
        Server(api.database, "0.0.0.0", 0, anonymous_reads=False)

    secret = api.command("token", "create", "ci", "--scope", "tune").stdout.strip()
    api.http.headers["Authorization"] = f"Bearer {secret}"
    assert api.submit().status_code == 202
    assert api.command("token", "revoke", "ci").exit_code == 0
    problem(api.submit(), 401)
    listed = json.loads(api.command("token", "list", "--json").stdout)
    assert (listed["name"], listed["scope"], bool(listed["revoked_at"])) == ("ci", "tune", True)
