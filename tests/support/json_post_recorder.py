"""An HTTP server that records JSON POST requests, as a receiver of webhooks or alerts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


@contextmanager
def record_json_posts(status=200):
    """Respond to every POST with `status`. Yield an object with the server's `url` and the parsed request `bodies`."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", bodies=bodies)
        finally:
            server.shutdown()
