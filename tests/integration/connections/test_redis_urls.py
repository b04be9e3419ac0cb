"""kombu and redis-py interpret ERRANDS_REDIS_URL identically."""

import asyncio
import json
from contextlib import aclosing
from urllib.parse import quote, urlsplit

import celery
import pytest
import redis
import trustme

from errands.broker.connection import create_broker_connection
from errands.broker.notifications import Broker
from errands.testing.process import allocate_port, wait_until

CONFIG = "[agents.default]"
OPTIONS = {"workers": 0}
PASSWORD = "p@ss/w:rd;#?+%41"


@pytest.fixture
def admin_client(deployment):
    with redis.Redis.from_url(deployment.redis.url) as client:
        yield client


@pytest.fixture
def tls_url(deployment, admin_client, tmp_path):
    """The certificate is valid for 127.0.0.1 only, and its authority is in `tmp_path / "root.pem"`."""
    authority, port = trustme.CA(), allocate_port()
    authority.cert_pem.write_to_path(tmp_path / "root.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path := str(tmp_path / "server.pem"))
    admin_client.config_set("tls-cert-file", path, "tls-key-file", path, "tls-auth-clients", "no", "tls-port", port)
    return f"rediss://:{urlsplit(deployment.redis.url).password}@127.0.0.1:{port}"


def create_user_url(deployment, admin_client, *rules):
    admin_client.execute_command(
        "ACL", "SETUSER", "app@prod", "reset", "on", f">{PASSWORD}", "~*", "&*", "+@all", *rules
    )
    return f"redis://app%40prod:{quote(PASSWORD, safe='')}@127.0.0.1:{urlsplit(deployment.redis.url).port}"


def query_with_redis_py(url):
    async def fetch_client_info():
        async with Broker(url) as broker:
            return await broker._redis.client_info()

    return asyncio.run(fetch_client_info())


def query_with_kombu(url):
    with create_broker_connection(Broker(url).redis_options) as connection:
        return connection.default_channel.client.client_info()


parametrize_clients = pytest.mark.parametrize("query_client_info", [query_with_redis_py, query_with_kombu])


@parametrize_clients
@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", {"db": "0", "user": "app@prod"}),
        ("/3", {"db": "3"}),
        ("?db=2&socket_timeout=5&socket_connect_timeout=1.5&socket_keepalive=false", {"db": "2"}),
        ("/1?db=2&client_name=jobs&protocol=2&health_check_interval=5", {"db": "2", "name": "jobs", "resp": "2"}),
        ("?protocol=3&decode_responses=true&retry_on_timeout=true&max_connections=1", {"resp": "3"}),
    ],
)
def test_parameters_reach_the_server(deployment, admin_client, query_client_info, suffix, expected):
    client_info = query_client_info(create_user_url(deployment, admin_client) + suffix)

    assert {name: str(client_info[name]) for name in expected} == expected


@parametrize_clients
@pytest.mark.parametrize(
    ("host", "query", "is_accepted"),
    [
        ("127.0.0.1", "", False),
        ("127.0.0.1", "ssl_cert_reqs=CERT_REQUIRED", False),
        ("127.0.0.1", "ssl_ca_certs={root}", True),
        ("127.0.0.1", "ssl_ca_certs={root}&ssl_cert_reqs=CERT_REQUIRED", True),
        ("127.0.0.1", "ssl_ca_certs={root}&ssl_cert_reqs=required", True),
        ("localhost", "ssl_ca_certs={root}", False),
        ("localhost", "ssl_ca_certs={root}&ssl_check_hostname=0", True),
        ("localhost", "ssl_cert_reqs=none", True),
        ("localhost", "ssl_cert_reqs=CERT_NONE", True),
    ],
)
def test_tls_parameters_control_certificate_verification(
    tls_url, tmp_path, query_client_info, host, query, is_accepted
):
    url = f"{tls_url.replace('127.0.0.1', host)}/4?{query.format(root=tmp_path / 'root.pem')}"

    if is_accepted:
        assert query_client_info(url)["db"] == 4
    else:
        with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
            query_client_info(url)


@pytest.mark.parametrize(
    ("channel", "notify"),
    [
        ("queued", lambda broker, topic: broker.notify_queued([topic])),
        ("wake-ups", lambda broker, topic: broker.notify_appended([topic], [])),
    ],
)
def test_database_numbers_share_no_notifications(deployment, admin_client, channel, notify):
    def count_subscribers():
        return [count for _, count in admin_client.pubsub_numsub(f"errands.{channel}.5", f"errands.{channel}.6")]

    async def exchange_messages():
        async with (
            asyncio.timeout(30),
            Broker(f"{deployment.redis.url}?db=5&decode_responses=1") as first,
            Broker(f"{deployment.redis.url}?db=6&decode_responses=1") as second,
            aclosing(first.subscribe(channel)) as first_stream,
            aclosing(second.subscribe(channel)) as second_stream,
        ):
            first_message, second_message = map(asyncio.ensure_future, [anext(first_stream), anext(second_stream)])
            await asyncio.to_thread(wait_until, lambda: count_subscribers() == [1, 1])
            notify(first, "first-topic")
            assert await first_message == ["first-topic"]
            notify(second, "second-topic")
            assert await second_message == ["second-topic"]

    asyncio.run(exchange_messages())


def test_check_reports_a_failure_of_kombu_alone(deployment, admin_client, model):
    model.script = ["Hello."]
    assert (
        deployment.run_command(
            "check", ERRANDS_REDIS_URL=create_user_url(deployment, admin_client) + "?db=2"
        ).returncode
        == 0
    )

    result = deployment.run_command(
        "check", ERRANDS_REDIS_URL=create_user_url(deployment, admin_client, "-llen") + "?db=2"
    )

    assert result.returncode == 1
    assert "FAILED  Redis: kombu: " in result.stdout


@pytest.mark.parametrize("protocol", [2, 3])
def test_worker_consumes_from_the_database_in_the_query(deployment, admin_client, protocol):
    url = f"{create_user_url(deployment, admin_client)}?db=7&socket_timeout=5&protocol={protocol}"
    worker = deployment.start_worker(ERRANDS_REDIS_URL=url)

    with celery.Celery(broker=deployment.redis.url.removesuffix("/0") + "/7", set_as_current=False) as app:
        app.send_task("errands.work", ["00000000-0000-0000-0000-000000000000"], queue="errands.default")
        wait_until(lambda: any(stats["total"] for stats in wait_until(app.control.inspect(limit=1).stats).values()))
        assert PASSWORD not in json.dumps(wait_until(app.control.inspect(limit=1).stats))
    worker.kill()
