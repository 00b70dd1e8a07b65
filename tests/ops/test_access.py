"""Tokens, TLS, where a server listens, and what it tells operators."""

import datetime
import gc
import hashlib
import ipaddress
import logging
import pickle
import ssl
import urllib.error
import urllib.request
import warnings
import weakref

import grpc
import numpy as np
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import replay_core as rc
from replay_core.client.remote.sessions import Session
from replay_core.engine import memory
from replay_core.server.auth import TokenChecker
from tests.ops.tools import eventually, python

TABLE, TOKEN = rc.Table("t", 1000), "s3cret-t0ken"
STATUS = health_pb2.HealthCheckResponse


def make_identity(folder, address="127.0.0.1", key=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=replay")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    cert = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))]), False)
        .sign(key, None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256())
    )
    folder.mkdir(exist_ok=True)
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(cert.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}


def scrape(server, token=None, context=None):
    url = f"{'https' if context else 'http'}://127.0.0.1:{server.metrics_port}/metrics"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    with opener.open(request, timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}


def channel_to(server):
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_only_the_right_token_gets_in_and_none_is_shown(transport, caplog):
    caplog.set_level(logging.DEBUG)
    with rc.Server([TABLE], token=TOKEN) as server:
        for wrong in (None, "other", TOKEN[:-1], TOKEN + "x"):
            with rc.connect(server.address, token=wrong, transport=transport) as client:
                with pytest.raises(rc.AuthenticationError, match="token=") as error:
                    client.insert("t", np.arange(3))
                assert "s3cret" not in repr(error.value)
        with rc.connect(server.address, token=TOKEN, transport=transport) as client:
            assert client.info("t").size == pickle.loads(pickle.dumps(client)).info("t").size == 0
            assert "s3cret" not in f"{client!r} {server!r} {client._backend.endpoint!r}"
    assert "refused" in caplog.text
    assert "serving the tables ['t']" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("token", ["", "two words", "line\n", "tökén", b"bytes"])
def test_a_token_that_no_header_can_carry_is_refused(token):
    for start in (lambda: rc.Server([TABLE], token=token), lambda: rc.connect("127.0.0.1:1", token=token)):
        with pytest.raises(rc.InvalidInputError, match="a token must be"):
            start()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "192.0.2.1", "replay.invalid", ""])
def test_listening_beyond_loopback_needs_a_token_or_an_opt_out(host, monkeypatch):
    monkeypatch.setattr("replay_core.server.server.Checkpointer", None)  # should the guard fail, still nothing listens
    with pytest.raises(rc.InvalidInputError, match="allow_unauthenticated" if host else "host must be"):
        rc.Server([TABLE], host=host)


def test_by_default_a_server_listens_on_loopback_only():
    with rc.Server([TABLE], metrics_port=0) as server:
        listening = {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}
        ports = server.port, server.tcp_port, server.metrics_port
        assert [ip.removeprefix("::ffff:") for ip, port in listening if port in ports] == ["127.0.0.1"] * 3


def test_tls(tmp_path):
    identity = make_identity(tmp_path)
    with rc.Server([TABLE], token=TOKEN, metrics_port=0, **identity) as server:
        with rc.connect(server.address, token=TOKEN, tls=identity["tls_cert"], same_host=False) as client:
            assert (client.get("t", client.insert("t", np.ones((9, 2**17)))).data == 1).all()
        for trusted in (True, make_identity(tmp_path / "other")["tls_cert"]):
            client = rc.connect(server.address, token=TOKEN, tls=trusted)
            with client, pytest.raises(rc.AuthenticationError, match="certificate is not trusted"):
                client.info(timeout=20)
        with pytest.raises(rc.UnavailableError):
            rc.connect(server.address, token=TOKEN).info(timeout=0.3)
        context = ssl.create_default_context(cafile=identity["tls_cert"])
        context.verify_flags = ssl.VERIFY_DEFAULT
        assert scrape(server, TOKEN, context)["replay_table_items", "t"] == 9


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"])
def test_tls_true_trusts_what_the_system_trusts(tmp_path, monkeypatch, variable):
    identity = make_identity(tmp_path)
    (tmp_path / "0123abcd.0").symlink_to(identity["tls_cert"])
    monkeypatch.setenv(variable, str(tmp_path if variable == "SSL_CERT_DIR" else identity["tls_cert"]))
    with rc.Server([TABLE], **identity) as server, rc.connect(server.address, tls=True, transport="tcp") as client:
        assert client.info("t", timeout=20).size == 0


@pytest.mark.parametrize("key", [rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP384R1())])
def test_the_other_kinds_of_key_that_grpc_takes(tmp_path, key):
    identity = make_identity(tmp_path, key=key)
    with rc.Server([TABLE], **identity) as server, rc.connect(server.address, tls=identity["tls_cert"]) as client:
        assert client.info("t", timeout=20).size == 0


@pytest.mark.parametrize("key", [ed25519.Ed25519PrivateKey.generate(), ec.generate_private_key(ec.SECP521R1())])
def test_a_key_with_which_nobody_could_connect_is_refused(tmp_path, key):
    identity = make_identity(tmp_path, key=key)
    with identity["tls_cert"].open("ab") as chain:  # only the server's own certificate counts
        chain.write(make_identity(tmp_path / "issuer")["tls_cert"].read_bytes())
    with pytest.raises(rc.InvalidInputError, match="RSA, and ECDSA on P-256 or P-384"):
        rc.Server([TABLE], **identity)


def test_a_certificate_for_another_address_is_refused(tmp_path):
    identity = make_identity(tmp_path, "192.0.2.1")
    with rc.Server([TABLE], **identity) as server, pytest.raises(rc.AuthenticationError, match="not trusted"):
        rc.connect(server.address, tls=identity["tls_cert"]).info(timeout=20)


def test_bad_tls_files_are_named(tmp_path):
    identity, other = make_identity(tmp_path), make_identity(tmp_path / "other")
    for change, message in [
        ({"tls_key": None}, "needs both"),
        ({"tls_key": tmp_path / "none"}, "cannot read tls_key"),
        ({"tls_key": other["tls_key"]}, "a certificate and its private key"),
        ({"tls_key": other["tls_key"].read_text()}, "^tls_key must be the path of a PEM file$"),
    ]:
        with pytest.raises(rc.InvalidInputError, match=message):
            rc.Server([TABLE], **{**identity, **change})
    with pytest.raises(rc.InvalidInputError, match="cannot read tls"):
        rc.connect("127.0.0.1:1", tls=tmp_path / "none")


@pytest.mark.parametrize("address", ["host", "http://host:1", "host:70000", "host:0", 8000, None])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(rc.InvalidInputError, match="host:port"):
        rc.connect(address)


@pytest.mark.parametrize("option", ["port", "tcp_port", "metrics_port"])
def test_a_port_in_use_is_refused_and_the_folder_let_go(tmp_path, option):
    with rc.Server([TABLE]) as server:
        with pytest.raises(rc.InvalidInputError, match=str(server.port)):
            rc.Server([TABLE], checkpoint_dir=tmp_path, **{option: server.port})
        rc.local([TABLE], checkpoint_dir=tmp_path).close()


def test_standard_health_checks(tmp_path):
    with rc.Server([TABLE], checkpoint_dir=tmp_path) as server, channel_to(server) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        for name in ("", "replay_core.v1.Replay"):
            assert health.Check(health_pb2.HealthCheckRequest(service=name), timeout=30).status == STATUS.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(health_pb2.HealthCheckRequest(service="other"), timeout=30)
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=30)
        assert next(watch).status == STATUS.SERVING
        server._service.stop(drain=False)
        assert next(watch).status == STATUS.NOT_SERVING


def test_health_checks_and_metrics_need_the_token():
    with rc.Server([TABLE], token=TOKEN, metrics_port=0) as server, channel_to(server) as channel:
        check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            check(request, timeout=30)
        assert check(request, timeout=30, metadata=[("authorization", f"Bearer {TOKEN}")]).status == STATUS.SERVING
        with pytest.raises(urllib.error.HTTPError, match="401") as refused:
            scrape(server, "other")
        refused.value.close()
        assert scrape(server, TOKEN)["replay_refused_tokens_total",] == 2


def test_monitors_have_a_token_of_their_own_that_opens_no_table():
    monitoring = hashlib.sha256(f"monitor:{TOKEN}".encode()).hexdigest()
    with rc.Server([TABLE], token=TOKEN, metrics_port=0) as server, channel_to(server) as channel:
        check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        assert check(request, timeout=30, metadata=[("authorization", f"Bearer {monitoring}")]).status == STATUS.SERVING
        assert scrape(server, monitoring)["replay_table_items", "t"] == 0
        with rc.connect(server.address, token=monitoring) as client, pytest.raises(rc.AuthenticationError):
            client.info()
    tokens = TokenChecker(TOKEN)
    assert tokens.accepts_monitor(f"Bearer {monitoring}", "another host", has_tls=False)
    assert tokens.accepts_monitor(f"Bearer {TOKEN}", "another host", has_tls=True)
    assert not tokens.accepts_monitor(f"Bearer {TOKEN}", "another host", has_tls=False)


def test_both_ends_take_the_token_from_the_environment_unless_one_is_given(monkeypatch):
    monkeypatch.setenv("REPLAY_CORE_TOKEN", f"{TOKEN}\n")
    with rc.Server([TABLE]) as server, rc.Server([TABLE], token="given") as other:
        for address, token in ((server.address, None), (server.address, TOKEN), (other.address, "given")):
            with rc.connect(address, token=token) as client:
                assert client.info("t").size == 0
        monkeypatch.delenv("REPLAY_CORE_TOKEN")
        with rc.connect(server.address) as client, pytest.raises(rc.AuthenticationError, match="REPLAY_CORE_TOKEN"):
            client.clear("t")
    monkeypatch.setenv("REPLAY_CORE_TOKEN", "")
    with pytest.raises(rc.InvalidInputError, match="the token in REPLAY_CORE_TOKEN must be"):
        rc.Server([TABLE])


def test_metrics_count_leases_and_their_expiries():
    with rc.Server([rc.Table.queue("q", 5)], metrics_port=0) as server, rc.connect(server.address) as client:
        client.insert("q", np.arange(5))
        client.sample("q", 2, lease=600)
        client.sample("q", 3, lease=0.01)
        client.sample("q", 3, timeout=60)
        seen = scrape(server)
    assert (seen["replay_table_leased_items", "q"], seen["replay_table_leases_expired_total", "q"]) == (2, 3)


def test_metrics_tell_what_happened(tmp_path):
    odd = 'z"} 1 \\n'
    tables = [rc.Table("t", 1000, sampler=rc.Prioritized()), rc.Table(odd, 5)]
    with rc.Server(tables, checkpoint_dir=tmp_path, metrics_port=0) as server, rc.connect(server.address) as client:
        client.insert("t", np.arange(1200))
        with client.loader("t", 50, prefetch=True, num_batches=5) as loader:
            for batch in loader:
                loader.update_priorities(batch.info.key, batch.info.priority + 1)
        with pytest.raises(TimeoutError):
            client.sample(odd, 1, timeout=0.3)
        age = scrape(server)["replay_checkpoint_age_seconds",]
        client.checkpoint()
        seen = scrape(server)
    counts = {"items": 1000, "bytes": 8000, "inserted_total": 1200, "removed_total": 200, "sampled_total": 250}
    assert {name: seen[f"replay_table_{name}", "t"] for name in counts} == counts
    assert seen["replay_table_read_ahead_rows_total", "t"] == 200
    assert 100 < seen["replay_table_read_ahead_hits_total", "t"] == round(loader.hit_rate * 250) < 200
    assert (
        seen["replay_table_wait_seconds_total", "sample", odd]
        > 0
        == seen["replay_table_wait_seconds_total", "insert", odd]
    )
    assert seen["replay_request_seconds_count", "checkpoint"] == 1
    assert min(age, seen["replay_checkpoint_age_seconds",], seen["replay_checkpoint_seconds",]) > 0


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_stopped_server_frees_its_tables(tmp_path, transport):
    server = rc.Server([TABLE], checkpoint_dir=tmp_path, metrics_port=0)
    store = weakref.ref(server._service.engine.store)
    with rc.connect(server.address, transport=transport) as client:
        client.insert("t", np.arange(3))
        client.checkpoint()
        gc.disable()
        try:
            server.stop()
            eventually(lambda: store() is None, 10)
        finally:
            gc.enable()
    assert server.wait(0)


@pytest.mark.parametrize("transport", [pytest.param("auto", marks=pytest.mark.same_host), "tcp"])
def test_later_connections_of_a_client_go_straight_to_the_socket(monkeypatch, transport):
    monkeypatch.setattr("replay_core.client.remote.sessions._SILENT_SECONDS_IN_A_CALL", 60)
    with rc.Server([TABLE]) as server, rc.connect(server.address, transport=transport) as client:
        client.info()
        monkeypatch.setattr("replay_core.client.remote.sessions.GrpcLink", None)
        client._backend.sessions.idle[:] = [Session(client._backend.endpoint)]
        assert client.info("t").size == 0


def test_an_embedded_client_imports_no_grpc(tmp_path):
    code = """
import sys, numpy as np, replay_core as rc
client = rc.local([rc.Table("t", 5)], checkpoint_dir=sys.argv[1])
client.insert("t", np.arange(3))
rc.open_checkpoint(client.checkpoint()).sample("t", 2)
print([name for name in ("grpc", "google.protobuf", "prometheus_client") if name in sys.modules])
"""
    with python(code, tmp_path) as process:
        assert process.stdout.readline() == "[]\n"


def test_a_table_that_will_not_fit_is_warned_of_once(serve, monkeypatch):
    assert 2**27 < memory.memory_limit() <= psutil.virtual_memory().total
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**9)
    with pytest.warns(rc.ReplayWarning, match=r"'declared' will not fit.* 8\.1 GB, and there are 1\.0 GB"):
        serve(rc.Table("declared", 10**6, signature=rc.Field((1000,), "float64")))
    client = serve(rc.Table("large", 10**6), rc.Table("capped", 10**6, max_bytes=10**8), TABLE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in [*client.info()] * 3:
            client.insert(name, np.ones((2, 1000)))
    assert [str(each.message)[:30] for each in caught] == ["table 'large' will not fit in "]
