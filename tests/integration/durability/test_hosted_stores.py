"""Postgres and Redis URLs in the forms that hosting providers use."""

import pytest
import trustme

from errands.testing.process import allocate_port, wait_until
from support.cluster import CONFIG  # noqa: F401

OPTIONS = {"workers": 0}


@pytest.fixture
def hosted_env(deployment, cluster, tmp_path):
    """Variables that connect to Redis over TLS, and to Postgres with the `postgres://` scheme."""
    authority, port = trustme.CA(), allocate_port()
    authority.cert_pem.write_to_path(ca_path := tmp_path / "root.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        certificate_path := tmp_path / "own.pem"
    )
    tls_options = "tls-cert-file", str(certificate_path), "tls-key-file", str(certificate_path)
    cluster.redis.config_set(*tls_options, "tls-auth-clients", "no", "tls-port", port)
    yield {
        "ERRANDS_REDIS_URL": f"{deployment.redis.url.replace('redis', 'rediss', 1).rpartition(':')[0]}:{port}/0",
        "ERRANDS_DATABASE_URL": deployment.database_url.replace("postgresql", "postgres", 1) + "?sslmode=prefer",
        "SSL_CERT_FILE": str(ca_path),
    }
    cluster.kill_workers()


def test_notifications_and_celery_messages_are_exchanged_over_tls(deployment, runner, cluster, hosted_env):
    deployment.api.kill()
    deployment.api = deployment.start_process("api", "--port", str(deployment.port), **hosted_env).wait_until_ready()
    runs = cluster.wait_until_notification_is_published()

    deployment.start_worker(**hosted_env)

    assert set(runner.wait_for_outcomes(*runs)) == {"succeeded"}
    cluster.wait_until_worker_uses_redis()


def test_untrusted_redis_certificate_is_rejected(deployment, runner, hosted_env):
    worker = deployment.start_worker(ERRANDS_REDIS_URL=hosted_env["ERRANDS_REDIS_URL"])

    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in worker.log.read_text())
    assert runner.wait_for_outcomes(runner.submit()) == ["succeeded"]
