"""TLS, client certificates and tokens, through the Python SDK and, by tdctl, the C++ one."""

import pickle

import grpc
import pytest
import torch
from safetensors.torch import save_file

import tdserve
from tdserve._proto import METHODS
from tdserve._proto import service as pb
from tests.support.processes import Server, run

WRITER = "writer-0123456789abcdef"
READER = "reader-0123456789abcdef"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with tokens, an authority and its certificates, and a stranger's certificate."""
    folder = tmp_path_factory.mktemp("access")
    request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1"]
    for name, signing in [("ca", []), ("stranger", []), ("server", signed), ("client", signed)]:
        outputs = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        run(*request, "-noenc", "-subj", f"/CN={name}", *outputs, *signing, cwd=folder)
    text = f"\ufeff# Actors\r\nread-write {WRITER}\r\n\r\n read-only\t{READER}  # Dashboards"
    (folder / "tokens").write_text(text)
    (folder / "writer").write_text(f"\ufeff{WRITER}\r\n")
    (folder / "reader").write_text(READER)
    (folder / "unknown").write_text(WRITER[:-1])
    save_file({"x": torch.ones(2)}, folder / "data.safetensors")
    return folder


def tls_flags(files):
    return ["--device=cpu", "--tls-cert", files / "server.pem", "--tls-key", files / "server.key"]


@pytest.fixture(scope="module")
def with_tokens(files):
    with Server("--device=cpu", "--auth-tokens", files / "tokens") as server:
        yield server
        assert "0123456789" not in server.log()


def attempts(server, files, **named):
    """Puts with each SDK, given these of `files`. Returns each one's error, or an empty string."""
    options = {option: files / name for option, name in named.items()}
    flags = [f"--{option.replace('_', '-')}={path}" for option, path in options.items()]
    in_cpp = server.tdctl(*flags, "put", "td", files / "data.safetensors", check=False).stderr
    try:
        with tdserve.connect(server.address, retry_for=0, **options) as client:
            client.put("td", {"x": torch.ones(1 << 20)}).fetch()
    except (tdserve.AccessDeniedError, tdserve.UnavailableError) as error:
        return in_cpp, str(error)
    return in_cpp, ""


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({}, "needs a token"),
        ({"token_file": "unknown"}, "does not know the token"),
        ({"token_file": "reader"}, "this token is read-only"),
    ],
)
def test_a_write_needs_a_writers_token(with_tokens, files, named, message, transport):
    for error in attempts(with_tokens, files, **named):
        assert message in error
        assert "0123456789" not in error
    assert with_tokens.tdctl("health").stdout == "serving\n"
    assert attempts(with_tokens, files, token_file="writer") == ("", "")


def test_every_call_needs_a_token_and_only_reads_pass_with_a_readers(with_tokens):
    def code(method, token):
        call = channel.unary_stream(METHODS[method].path)
        try:
            list(call(b"", metadata=[("authorization", f"bearer {token}")] if token else None))
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK

    with grpc.insecure_channel(with_tokens.address) as channel:
        assert {code(method, None) for method in METHODS} == {grpc.StatusCode.UNAUTHENTICATED}
        denied = {m for m in METHODS if code(m, READER) == grpc.StatusCode.PERMISSION_DENIED}
    writes = (
        "Put SaveAs Delete Set Update DeleteKey SetLock Append Take SetRows UpdateRows Checkpoint "
        "EditKeys OpenQueue AppendToQueue UpdateQueue TakeWork AckWork EndWork DeleteFromQueue "
        "RetryFailed FinishQueue OpenReplay AppendToReplay UpdatePriorities ClearReplay "
        "Import DeleteExported"
    )
    assert denied == set(writes.split())


def test_a_reader_can_reorganise_but_not_in_place_or_by_writing_back(with_tokens):
    writer = tdserve.connect(with_tokens.address, token=WRITER)
    version = writer.put("rows", {"a.b": torch.ones(2)}, batch_size=[2]).version
    other = writer.put("other", {"c": torch.ones(2)}, batch_size=[2]).snapshot()
    reader = tdserve.connect(with_tokens.address, token=READER)
    remote = reader["rows"]
    with remote.unflatten_keys() as nested:
        assert len(nested.group_by(("a", "b"))[1]) == 1
    forged = pb.WriteBackRequest(
        source={"name": "rows"}, source_version=version, result_name=other.name
    )
    for write in [
        lambda: remote.unflatten_keys(inplace=True),
        lambda: remote.flatten_keys(inplace=True),
        lambda: remote.split_keys(["a.b"], inplace=True),
        lambda: remote._handle.connection.unary(forged, pb.WriteBackResponse),
    ]:
        with pytest.raises(PermissionError, match="read-only"):
            write()
    assert remote.version == version


def test_a_pickled_client_finds_its_token_anew(with_tokens, files, monkeypatch):
    given = pickle.dumps(tdserve.connect(with_tokens.address, token=WRITER)["td"])
    from_file = pickle.dumps(tdserve.connect(with_tokens.address, token_file=files / "writer"))
    assert WRITER.encode() not in given + from_file
    pickle.loads(from_file).put("td", {})
    with pytest.raises(tdserve.AccessDeniedError):
        pickle.loads(given).fetch()
    monkeypatch.setenv("TDSERVE_TOKEN", READER)
    assert pickle.loads(given).fetch().is_empty()
    assert "td" in with_tokens.tdctl("ls").stdout


def test_tls_refuses_plain_text_and_clients_refuse_an_unknown_server(files):
    with Server(*tls_flags(files), "--health-listen=127.0.0.1:0") as server:
        for named in [{}, {"ca_file": "stranger.pem"}]:
            assert all("unavailable" in error for error in attempts(server, files, **named))
        assert attempts(server, files, ca_file="ca.pem") == ("", "")
        probe = ["tdctl", "--address", server.side_address("health")]
        assert run(*probe, "health").stdout == "serving\n"
        assert run(*probe, "ls", check=False).returncode == 1


def test_with_tls_no_lane_crosses_the_network(files, monkeypatch):
    monkeypatch.delenv("TDSERVE_TRANSPORT", raising=False)
    with Server(*tls_flags(files)) as server:
        assert "direct lanes" not in server.log()
        assert tdserve.connect(server.address, ca_file=files / "ca.pem").transport == "shared"
    flags = [*tls_flags(files), "--listen=127.0.0.1:0", "--direct-listen=127.0.0.1:0"]
    assert "--direct-listen is not encrypted" in run("tdserve", *flags, check=False).stderr


def test_mutual_tls_needs_a_signed_certificate_except_for_health(files, monkeypatch):
    def holding(name):
        return {"ca_file": "ca.pem", "cert_file": f"{name}.pem", "key_file": f"{name}.key"}

    with Server(*tls_flags(files), "--tls-client-ca", files / "ca.pem") as server:
        for error in attempts(server, files, ca_file="ca.pem"):
            assert "needs a client certificate" in error
        assert all("unavailable" in e for e in attempts(server, files, **holding("stranger")))
        assert server.tdctl("--ca-file", files / "ca.pem", "health").stdout == "serving\n"
        assert attempts(server, files, **holding("client")) == ("", "")
        for option, name in holding("client").items():
            monkeypatch.setenv(f"TDSERVE_{option.upper()}", str(files / name))
        assert attempts(server, files) == ("", "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nobody\n", "lists no token"),
        (f"\n{WRITER}\n", "line 2: expected"),
        (f"{WRITER} read-write", "line 1: expected"),
        ("read-only 0123456789", "at least 16 characters"),
        (f"read-only {WRITER}\nread-write {WRITER}", "line 2: this token is listed twice"),
    ],
)
def test_a_bad_token_file_stops_the_start_without_being_shown(tmp_path, text, message):
    (tmp_path / "tokens").write_text(text)
    done = run("tdserve", "--listen=127.0.0.1:0", "--auth-tokens", tmp_path / "tokens", check=False)
    assert done.returncode == 1
    assert message in done.stderr
    assert "0123456789" not in done.stderr


@pytest.mark.parametrize(
    ("cert", "key", "message"),
    [
        ("server.pem", "client.key", "client.key: this is not the key of server.pem"),
        ("server.key", "server.key", "server.key: expected a certificate"),
        ("server.pem", "absent", "absent: cannot open"),
    ],
)
def test_bad_tls_files_are_named(files, cert, key, message):
    flags = ["--listen=127.0.0.1:0", "--tls-cert", cert, "--tls-key", key]
    assert message in run("tdserve", *flags, check=False, cwd=files).stderr


@pytest.mark.parametrize("method", ["SplitKeys", "Wait", "Get"])
def test_a_request_is_not_parsed_before_its_token_is_checked(with_tokens, method):
    def refusal(token):
        with grpc.insecure_channel(with_tokens.address) as channel:
            call = channel.unary_stream(f"/tdserve.v1.TensorDictService/{method}")
            with pytest.raises(grpc.RpcError) as raised:
                list(call(b"\xff" * 100, metadata=[("authorization", f"Bearer {token}")]))
        return raised.value

    assert refusal("unknown").code() == grpc.StatusCode.UNAUTHENTICATED
    assert refusal(WRITER).details() == f"the request is not a valid tdserve.v1.{method}Request"
