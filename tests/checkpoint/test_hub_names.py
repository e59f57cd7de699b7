"""Hub names, against a hub of our own on the loopback interface."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants, hf_api

import longreach
from longreach import LongreachError
from longreach.interop import read_spec
from tests.models import micro_model

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        parts = self.path.partition("?")[0].strip("/").split("/")
        listing = parts[0] == "api"
        name, rest = (parts[2:4], parts[5:]) if listing else (parts[:2], parts[3:])
        revision = rest[0] if rest else "main"
        commit = COMMITS.get(revision, revision)
        folder = self.server.root / commit
        if name != ["lab", "tiny"]:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not folder.exists():
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if listing:
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            body = json.dumps({"id": "lab/tiny", "sha": commit, "siblings": files}).encode()
            return self.answer(200, body, {})
        body = (folder / rest[1]).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
        if span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.server.requests[-1] = ("RANGE", self.path)
            return self.answer(206, body[first : last + 1], headers)
        return self.answer(200, body, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    micro_model("transformer").save(tmp_path / COMMITS["main"])
    micro_model("mamba2").save(tmp_path / COMMITS["v1"])
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests = tmp_path, []
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


def downloaded_weights(hub):
    return any(how == "GET" and path.endswith(".safetensors") for how, path in hub.requests)


def test_a_revision_is_a_keyword_or_a_suffix(hub):
    assert read_spec("lab/tiny@v1").name == "mamba2"
    assert not downloaded_weights(hub)
    assert longreach.load("lab/tiny").spec.name == "transformer"
    assert longreach.load("lab/tiny", revision="v1").spec.name == "mamba2"


def test_what_the_hub_lacks_is_named(hub):
    with pytest.raises(LongreachError, match="no revision 'v2'"):
        longreach.load("lab/tiny@v2")
    with pytest.raises(LongreachError, match="lab/other is not a folder, and the hub has no such"):
        longreach.load("lab/other")


def test_a_mismatch_is_found_before_the_download(hub):
    path = hub.root / COMMITS["main"] / "config.json"
    path.write_text(path.read_text().replace('"width": 32', '"width": 48'))
    with pytest.raises(LongreachError, match="has the shape"):
        longreach.load("lab/tiny")
    assert not downloaded_weights(hub)


def test_without_the_hub_the_cache_serves_and_anything_else_says_why_not(hub, caplog):
    longreach.load("lab/tiny")
    hub.shutdown()
    hub.server_close()
    assert longreach.load("lab/tiny").spec.name == "transformer"
    assert "using the cached files" in caplog.text
    with pytest.raises(LongreachError, match="the hub cannot be reached"):
        longreach.load("lab/tiny@v1")


def test_a_missing_local_path_is_not_sent_to_the_hub(hub, monkeypatch):
    monkeypatch.chdir(hub.root)
    (hub.root / "runs").mkdir()
    for source in ("./absent", "runs/a/b"):
        with pytest.raises(LongreachError, match="does not exist"):
            longreach.load(source)
    assert not hub.requests
