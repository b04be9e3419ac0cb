"""A Postgres server with TLS and a Unix socket."""

import os
from pathlib import Path
from urllib.parse import quote, urlsplit

import trustme

from errands.local.programs import get_postgres_account
from errands.local.servers import Postgres
from errands.testing.process import allocate_port


class TlsPostgres(Postgres):
    """Accepts TLS with a certificate for 127.0.0.1 and db.test, and listens on a Unix socket named as Cloud SQL's."""

    def __init__(self, directory):
        super().__init__(directory / "postgres")
        self.directory, authority = directory, trustme.CA()
        self.socket_directory = directory / "project:region:instance"
        self.socket_directory.mkdir()
        self.socket_directory.chmod(0o777)
        authority.cert_pem.write_to_path(directory / "root.pem")
        trustme.CA().cert_pem.write_to_path(directory / "other_root.pem")
        authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(directory / "client.pem")
        trustme.CA().issue_cert("client").private_key_and_cert_chain_pem.write_to_path(directory / "other_client.pem")
        path = directory / "server.pem"
        authority.issue_cert("127.0.0.1", "db.test").private_key_and_cert_chain_pem.write_to_path(path)
        path.chmod(0o600)
        os.chown(path, get_postgres_account().get("user", -1), -1)

    def _spawn_process(self, command, **options):
        if Path(command[0]).name == "postgres":
            command += ["--ssl=on", f"--ssl_ca_file={self.directory}/root.pem"]
            command += [f"--ssl_{kind}_file={self.directory}/server.pem" for kind in ("cert", "key")]
            command += [f"--unix_socket_directories={self.socket_directory}"]
        return super()._spawn_process(command, **options)

    def format_url(self, template):
        parts = urlsplit(self.url)
        return template.format(
            url=self.url,
            address=parts.netloc,
            credentials=f"errands:{parts.password}",
            password=parts.password,
            port=parts.port,
            closed_port=allocate_port(),
            directory=self.directory,
            socket=self.socket_directory,
            quoted_socket=quote(str(self.socket_directory), safe=""),
        )
