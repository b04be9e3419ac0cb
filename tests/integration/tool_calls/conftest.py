import sqlite3
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from support.deployments import start_deployment


class ShopHandler(BaseHTTPRequestHandler):
    """Echoes the request, but drops the connection on the first request for each path that contains `lost`."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_first_request = all(path != self.path for path, _ in self.server.received_requests)
        self.server.received_requests.append((self.path, self.headers))
        if not (is_first_request and "lost" in self.path):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(f"{self.command} {self.path} with {self.headers['Authorization']}".encode())

    do_POST = do_GET


@pytest.fixture(scope="session")
def shop_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ShopHandler) as server:
        server.received_requests = []
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def worker_env(shop_server, tmp_path_factory):
    """Variables that are set for workers but not for the API."""
    database_path = tmp_path_factory.mktemp("orders") / "orders.db"
    with closing(sqlite3.connect(database_path)) as database:
        database.executescript("CREATE TABLE orders (id TEXT, total INT); INSERT INTO orders VALUES ('A-1', 40)")
    return {
        "ORDERS_URL": f"sqlite:///{database_path}",
        "SHOP_URL": f"http://127.0.0.1:{shop_server.server_port}",
        "SHOP_ACCESS": "shop-canary",
        "PYTHON": sys.executable,
        "POOL_KEY": "pool'é\"canary",
        "POOL_DIRECTORY": str(database_path.parent),
        "UNUSED_URL": "postgresql://agent:unused-canary@127.0.0.1/orders",
    }


@pytest.fixture(scope="session")
def module_deployment(errands_postgres, worker_env, tmp_path_factory):
    """One deployment for all modules in this directory."""
    directory, config = tmp_path_factory.mktemp("tool_calls"), Path(__file__).with_name("errands.toml")
    with start_deployment(config, errands_postgres, directory, workers=0) as (deployment, model):
        deployment.start_worker("--agent", "default", "--agent", "built_in", **worker_env)
        yield deployment, model


@pytest.fixture
def start_worker(deployment):
    """Starts a worker for agents that the shared worker does not run, and kills it after the test."""
    workers = []

    def start_agent_worker(*agents, **env):
        workers.append(deployment.start_worker(*(f"--agent={agent}" for agent in agents), **env))
        return workers[-1]

    yield start_agent_worker
    for worker in workers:
        worker.kill()
