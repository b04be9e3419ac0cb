"""A TCP proxy in front of Postgres that injects a connection fault at a chosen statement."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit


@dataclass
class Fault:
    marker: bytes
    mode: str
    triggered: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    completed: threading.Event = field(default_factory=threading.Event)


class PostgresFaultProxy:
    def __init__(self, url):
        self._upstream = ("127.0.0.1", urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._upstream[1]}/", f":{self._listener.getsockname()[1]}/")
        self._pending_fault = None

    def __enter__(self):
        _start_thread(self._accept_connections)
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def inject_fault(self, marker, mode):
        """Inject a fault at the next statement that contains `marker`.

        `before`: the connection drops and Postgres never gets the statement.
        `after`: Postgres commits it, and the connection drops before the response.
        `late`: the connection drops, and Postgres gets the statement once the fault is released.
        `slow`: Postgres commits it, and the response is forwarded once the fault is released.
        """
        self._pending_fault = fault = Fault(marker.encode(), mode)
        return fault

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                _start_thread(self._forward_requests, self._listener.accept()[0])

    def _forward_requests(self, client):
        with suppress(OSError), client, socket.create_connection(self._upstream) as server:
            matched_faults = []
            _start_thread(self._forward_responses, server, client, matched_faults)
            while data := client.recv(2**20):
                if (fault := self._pending_fault) and fault.marker in data:
                    self._pending_fault = None
                    matched_faults.append(fault)
                    if fault.mode in ("before", "late"):
                        client.shutdown(socket.SHUT_RDWR)
                        fault.triggered.set()
                        if fault.mode == "late":
                            fault.released.wait()
                            server.sendall(data)
                            fault.completed.wait()
                        break
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _forward_responses(self, server, client, matched_faults):
        with suppress(OSError):
            while data := server.recv(2**20):
                if matched_faults:
                    fault = matched_faults.pop()
                    fault.triggered.set()
                    fault.completed.set()
                    if fault.mode != "slow":
                        break
                    fault.released.wait()
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


def _start_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
