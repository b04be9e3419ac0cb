"""Secrets, status codes and proxies of webhooks, as the Standard Webhooks specification describes them."""

import select
import socket
import ssl
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import standardwebhooks
import trustme

from errands import Client
from errands.testing.process import allocate_port, wait_until

NEW_SECRET, OLD_SECRET, OLDEST_SECRET = (f"whsec_{b64encode(byte * 25).decode()}" for byte in (b"a", b"b", b"c"))
CONFIG = f"""
[agents.default]
[webhooks.billing]
url = "${{RECEIVER_URL}}"
secret = ["{NEW_SECRET}", "${{OLD_SECRETS:-}}"]
"""


class RecordingHandler(BaseHTTPRequestHandler):
    """A webhook receiver, and a proxy that tunnels only to `server.tunnel_address`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status, headers = self.server.response
        self.server.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        self.server.can_respond.wait()
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_CONNECT(self):
        self.server.requests.append(SimpleNamespace(path=self.path, headers=self.headers))
        with suppress(OSError), socket.create_connection(self.server.tunnel_address) as upstream:
            self.send_response(200)
            self.end_headers()
            peers = {self.connection: upstream, upstream: self.connection}
            while data := (source := select.select(peers, [], [])[0][0]).recv(65_536):
                peers[source].sendall(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start_server(tls_context=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler))
            if tls_context:
                server.socket = tls_context.wrap_socket(server.socket, server_side=True)
            server.address = f"127.0.0.1:{server.server_port}"
            server.requests, server.response, server.can_respond = [], (204, {}), threading.Event()
            server.can_respond.set()
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(server.can_respond.set)
            return server

        yield start_server


@pytest.fixture
def receiver(start_server):
    return start_server()


@pytest.fixture
def start_deployment(deploy, receiver, tmp_path, monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    (tmp_path / "errands.toml").write_text(CONFIG)
    default_env = {"RECEIVER_URL": f"http://{receiver.address}/"}
    return lambda workers=1, **env: deploy(tmp_path / "errands.toml", workers=workers, env=default_env | env)


def queue_deliveries(deployment, count=1, **options):
    """Cancelling a delayed run queues a delivery without a worker."""
    not_before = datetime.now(UTC) + timedelta(days=1)
    runs = deployment.client.submit_many(["x"] * count, webhook="billing", not_before=not_before, **options)
    for run in runs:
        deployment.client.cancel(run)


def wait_for_failures(deployment, count):
    return wait_until(lambda: failures if len(failures := deployment.client.failing_webhooks()) == count else None)


def wait_until_delivered(deployment):
    wait_until(lambda: not deployment.execute_sql("SELECT 1 FROM errands.deliveries"))


def test_every_secret_signs_during_rotation(start_deployment, receiver):
    queue_deliveries(start_deployment(OLD_SECRETS=f"{OLD_SECRET} {OLDEST_SECRET.rstrip('=')}"))
    [request] = wait_until(lambda: receiver.requests)
    for secret in (NEW_SECRET, OLD_SECRET, OLDEST_SECRET):
        assert standardwebhooks.Webhook(secret).verify(request.body, dict(request.headers))["type"] == "run.cancelled"


def test_410_disables_the_endpoint_until_an_operator_retries(start_deployment, receiver):
    deployment = start_deployment()
    receiver.response = 410, {}
    queue_deliveries(deployment)
    wait_for_failures(deployment, 1)
    deployment.workers[0].kill()
    deployment.start_worker()
    queue_deliveries(deployment, 2, tenant="acme")
    failures = wait_for_failures(deployment, 3)
    assert {(failure.error[:8], failure.next_attempt_at) for failure in failures} == {("HTTP 410", None)}
    assert len(receiver.requests) == 1

    receiver.response = 204, {}
    with Client(deployment.url, deployment.create_key("operator", "acme")) as tenant_client:
        assert tenant_client.retry_webhooks("billing").count == 2
    wait_for_failures(deployment, 1)
    assert deployment.client.retry_webhooks("billing").count == 1
    queue_deliveries(deployment)
    wait_until_delivered(deployment)
    assert (len(receiver.requests), len({request.headers["webhook-id"] for request in receiver.requests})) == (5, 4)


def test_retry_after_schedules_the_next_attempt(start_deployment, receiver):
    deployment = start_deployment()
    date = datetime.now(UTC) + timedelta(hours=3)
    cases = [("7200", 2), (format_datetime(date, usegmt=True), 3), (date.ctime(), 3), ("9" * 400, 24)]
    for count, (header, expected_hours) in enumerate([*cases, ("soon", 0)], 1):
        receiver.response = 503, {"Retry-After": header}
        queue_deliveries(deployment)
        newest = wait_for_failures(deployment, count)[0]
        assert round((newest.next_attempt_at - datetime.now(UTC)) / timedelta(hours=1)) == expected_hours


def test_429_with_retry_after_pauses_the_endpoint_for_every_worker(start_deployment, receiver):
    deployment = start_deployment()
    receiver.response = 429, {"Retry-After": "3600"}
    queue_deliveries(deployment)
    wait_for_failures(deployment, 1)
    deployment.workers[0].kill()
    queue_deliveries(deployment, 2)
    deployment.start_worker()
    assert deployment.run("Let the worker poll").state == "succeeded"
    assert deployment.execute_sql("SELECT sum(attempts) FROM errands.deliveries") == [(1,)]

    receiver.response = 204, {}
    deployment.client.retry_webhooks("billing")
    wait_until_delivered(deployment)
    assert len(receiver.requests) == 4


@pytest.mark.parametrize("status", [429, 502, 504])
def test_overload_status_reduces_concurrency_to_one(start_deployment, receiver, status):
    deployment = start_deployment()
    receiver.response = status, {}
    queue_deliveries(deployment)
    wait_for_failures(deployment, 1)
    receiver.can_respond.clear()
    copy_delivery = """
        INSERT INTO errands.deliveries (run_id, webhook, run)
        SELECT run_id, webhook, run FROM errands.deliveries, generate_series(1, 4)"""
    deployment.execute_sql(copy_delivery)
    wait_until(lambda: len(receiver.requests) > 1)
    assert len(deployment.execute_sql("SELECT 1 FROM errands.deliveries WHERE error IS NULL AND attempts > 0")) <= 1

    receiver.response = 204, {}
    receiver.can_respond.set()
    wait_until_delivered(deployment)


def test_https_proxy_is_used_and_no_credentials_reach_the_receiver(start_deployment, start_server, tmp_path):
    authority, tls_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls_context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "netrc").write_text("default login someone password private")
    receiver, proxy = start_server(tls_context), start_server()
    proxy.tunnel_address = receiver.server_address
    deployment = start_deployment(
        workers=0,
        RECEIVER_URL=f"https://{receiver.address}/",
        HTTPS_PROXY=f"http://user:p%40ss@{proxy.address}",
        SSL_CERT_FILE=str(tmp_path / "ca.pem"),
        NETRC=str(tmp_path / "netrc"),
    )
    queue_deliveries(deployment)
    # aiohttp reads SSL_CERT_FILE at import, which precedes the fork in `start_worker`.
    command = [sys.executable, "-Pm", "errands", "worker", "--metrics-port", str(allocate_port())]
    with subprocess.Popen(command, env=deployment.env) as worker:
        try:
            wait_until_delivered(deployment)
        finally:
            worker.kill()
    [tunnel], [request] = proxy.requests, receiver.requests
    assert tunnel.path == receiver.address
    assert tunnel.headers["proxy-authorization"] == f"Basic {b64encode(b'user:p@ss').decode()}"
    assert (request.headers["authorization"], request.headers["proxy-authorization"]) == (None, None)


@pytest.mark.parametrize("bypass", [False, True])
def test_http_proxy_is_used_unless_no_proxy_matches(start_deployment, start_server, receiver, bypass):
    proxy = start_server()
    deployment = start_deployment(HTTP_PROXY=proxy.address, NO_PROXY="localhost, 127.0.0.1" if bypass else "localhost")
    queue_deliveries(deployment)
    wait_until_delivered(deployment)
    paths = [[request.path for request in server.requests] for server in (proxy, receiver)]
    assert paths == ([[], ["/"]] if bypass else [[f"http://{receiver.address}/"], []])
