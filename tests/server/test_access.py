import base64
import socket

import pytest

from emu_gen.cli import serve
from emu_gen.cli.main import main
from emu_gen.errors import OptionError
from emu_gen.server.access import KEY_VARIABLE, AccessPolicy, read_origins
from emu_gen.server.errors import ApiError
from tests.server.servers import GENERATE, KEY, SITE, HttpCall, running

ALLOW = "Access-Control-Allow"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.0.1", "::1", "localhost"])
def test_loopback_needs_no_key(host):
    assert AccessPolicy.for_host(host, None) == AccessPolicy(None, any_host=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "localhost.example"])
def test_other_addresses_need_a_key_or_a_plain_no(host):
    with pytest.raises(OptionError, match="needs a key"):
        AccessPolicy.for_host(host, None)
    AccessPolicy.for_host(host, None, without_key=True).check(
        "POST", GENERATE, {"host": "box.example"}
    )
    guarded = AccessPolicy.for_host(host, KEY)
    guarded.check("POST", GENERATE, {"host": "box.example", "authorization": f"Bearer {KEY}"})
    with pytest.raises(ApiError, match="API key"):
        guarded.check("GET", "/", {"host": "box.example"})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--host", ""], "--host: is empty"),
        (["--api-key", ""], "--api-key: must be"),
        (["--api-key", KEY, "--no-api-key"], "a key is set too"),
        (["--allow-origin", "*"], "--allow-origin: must be one site"),
        (["--port", "70000"], "--port: must be"),
        (["--guidance", "much"], "--guidance: must be"),
    ],
)
def test_the_command_refuses_before_it_binds(monkeypatch, capsys, flags, words):
    monkeypatch.setattr(serve, "bind", lambda *_: pytest.fail("it went on"))
    assert main(["serve", *flags]) == 2
    assert words in capsys.readouterr().err


def test_the_key_can_come_from_the_environment(monkeypatch, capsys):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    assert main(["serve", "--no-api-key", "--model", "/missing", "--port", "0"]) == 2
    assert "a key is set too" in capsys.readouterr().err


def test_a_port_in_use_shows_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "/missing", "--port", str(taken.getsockname()[1])]) == 2
    assert "--port: cannot listen" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["/", "/page/main.js", "/metrics", "/v1/models", "/openapi.json"])
def test_the_key_guards_all_but_health(served, path):
    basic = base64.b64encode(f"anyone:{KEY}".encode()).decode()
    for wrong in ("", "Bearer other", "Bearer é", "Basic é", f"Digest {basic}"):
        assert served.call(path, Authorization=wrong).status == 401
    assert served.call(path, Authorization=f"Basic {basic}").status == 200
    assert served.call("/health", Authorization="").json["status"] == "ok"


def test_other_sites_cannot_use_a_server_without_a_key(server):
    body = {"prompt": "a", "size": "16x16"}
    for headers, code in [
        ({"Origin": "https://other.example"}, "origin_not_allowed"),
        ({"Origin": "http://127.0.0.1:1"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Sec_Fetch_Site": "same-site", "Sec_Fetch_Dest": "document"}, "origin_not_allowed"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "host_not_allowed"),
        ({"Host": "["}, "host_not_allowed"),
    ]:
        assert server.call(GENERATE, body, **headers).error["code"] == code
    assert server.steps == 0
    assert server.call(GENERATE, body, Origin=server.url).status == 200
    assert server.call("/health", Host="[::1]:80").status == 200
    assert (
        server.call("/health", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document").status == 200
    )


def test_cancelling_the_password_shows_a_sentence(served):
    reply = served.call("/", Authorization="")
    assert reply.headers["content-type"].startswith("text/plain")
    assert reply.headers["www-authenticate"].startswith("Basic")
    assert reply.data.startswith(b"This page needs the server's API key.")


def test_origins_are_spelled_as_browsers_send_them():
    given = ["HTTPS://Example.com:443/", "http://localhost:5173", " http://[::1]:80"]
    assert read_origins(given) == ("https://example.com", "http://localhost:5173", "http://[::1]")
    assert read_origins("http://a.example:443") == ("http://a.example:443",)
    for wrong in ("*", "null", "example.com", "https://*.example.com", "https://example.com/app"):
        with pytest.raises(ValueError, match="one site's scheme, host and port"):
            read_origins(wrong)


def test_an_allowed_site_can_call_and_can_read_errors(pipeline):
    site, body = "https://app.example", {"prompt": "a", "size": "16x16"}
    with running(pipeline, access=AccessPolicy(KEY, origins=[site])) as server:

        def preflight(origin):
            asked = {"Method": "POST", "Headers": "authorization,content-type,x-stainless-os"}
            headers = {f"Access-Control-Request-{name}": value for name, value in asked.items()}
            return HttpCall(server.url, GENERATE, None, headers | {"Origin": origin}, "OPTIONS")

        allowed = preflight(site).finish()
        assert allowed.status == 200 and "authorization" in allowed.headers[f"{ALLOW}-Headers"]
        browser = {"Origin": site, "Sec_Fetch_Site": "cross-site"}
        replies = [
            server.call(GENERATE, body, **browser),
            server.call(GENERATE, body | {"stream": True}, **browser),
            server.call(GENERATE, {}, **browser),
            server.call(GENERATE, body, **browser, Authorization=""),
        ]
        assert [reply.status for reply in replies] == [200, 200, 400, 401]
        for reply in (allowed, *replies):
            assert reply.headers[f"{ALLOW}-Origin"] == site
            assert f"{ALLOW}-Credentials" not in reply.headers
        assert "X-Request-Id" in replies[0].headers["Access-Control-Expose-Headers"]

        for other in ("http://app.example", "https://app.example:8443", "https://app.example.org"):
            refused = server.call(GENERATE, body, Origin=other)
            assert refused.status == 403 and "--allow-origin" in refused.error["message"]
            for reply in (refused, preflight(other).finish()):
                assert f"{ALLOW}-Origin" not in reply.headers


def test_the_command_passes_the_origins_on(served):
    assert served.call("/health", Origin=SITE).headers[f"{ALLOW}-Origin"] == SITE
