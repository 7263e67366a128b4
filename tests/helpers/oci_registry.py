"""A real OCI registry of the tests' own, on loopback, behind a password or behind tokens."""

import base64
import json
import shutil
import ssl
import subprocess
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, urlsplit

import httpx
from support import eventually, free_port

LOGIN = base64.b64encode(b"ci:sesame").decode()
_HTPASSWD = "ci:$2b$04$5rL2bEVGDoSsPgQ3KOVIkeqqCF5vNYZEq/aPNPC450.9n3.tYiuPO\n"


def certificate(folder):
    """The paths of one for 127.0.0.1 that signs itself, and of its key."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    subject = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-out", cert, "-keyout", key]
    subprocess.run(request, check=True, capture_output=True)
    return cert, key


@contextmanager
def web_server(answer, tls=None):
    """Its URL. `answer` takes a GET's path and headers, and gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path, self.headers)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def registry_with_password(folder):
    """Its host and port."""
    (folder / "htpasswd").write_text(_HTPASSWD)
    with _registry(folder, {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}) as host:
        yield host


@contextmanager
def registry_with_tokens(folder, cert, key):
    """As hosted registries are: anyone may pull, and a token has only the scope that was asked for."""

    def issue(path, headers):
        _, name, asked = parse_qs(urlsplit(path).query)["scope"][0].split(":")
        actions = asked.split(",") if headers["Authorization"] == f"Basic {LOGIN}" else ["pull"]
        access = [{"type": "repository", "name": name, "actions": actions}]
        claims = {"iss": "tests", "aud": "tests", "exp": int(time.time()) + 600, "access": access}
        return 200, {}, json.dumps({"token": _signed(claims, cert, key)}).encode()

    with web_server(issue) as realm:
        token = {"realm": realm, "service": "tests", "issuer": "tests", "rootcertbundle": str(cert)}
        with _registry(folder, {"token": token}) as host:
            yield host


def _signed(claims, cert, key):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    header = {"alg": "RS256", "x5c": [base64.b64encode(ssl.PEM_cert_to_DER_cert(cert.read_text())).decode()]}
    text = b".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
    signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", key], input=text)
    return (text + b"." + encoded(signature)).decode()


@contextmanager
def _registry(folder, auth):
    assert shutil.which("docker-registry"), "these tests need a registry: apt-get install docker-registry"
    host, storage = f"127.0.0.1:{free_port()}", {"filesystem": {"rootdirectory": str(folder / "storage")}}
    (config := folder / "config.yml").write_text(
        json.dumps({"version": "0.1", "http": {"addr": host}, "storage": storage, "auth": auth})
    )

    def answers():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{host}/v2/")

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(["docker-registry", "serve", config], stdout=log, stderr=log) as process,
    ):
        try:
            eventually(answers)
            yield host
        finally:
            process.kill()
