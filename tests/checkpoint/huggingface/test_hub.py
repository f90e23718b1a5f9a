"""Fetching by name, from a small server that answers as the hub does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tencentpretrain.checkpoint import read_checkpoint
from tests.huggingface_models import random_model

constants = pytest.importorskip("huggingface_hub.constants")

OLD, NEW = "a" * 40, "b" * 40
COMMITS = {"main": NEW, NEW: NEW, "v1": OLD, "refs%2Fpr%2F1": OLD, OLD: OLD}


class Hub(BaseHTTPRequestHandler):
    """Serves a folder for each commit as own/open. It lists the same for own/gated, and refuses the files."""

    def do_GET(self):
        route = re.match(r"(?:/api/models)?/own/(\w+)(?:/(\w+)/([^/?]+)/?([^?]*))?", self.path)
        name, action, revision, wanted = route.groups("main")
        if name == "forbidden":
            return self.answer(403)
        if name not in ("open", "gated"):
            return self.answer(401, {"X-Error-Message": "Invalid username or password."})
        if revision not in COMMITS:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit = COMMITS[revision]
        files = {path.name: path.read_bytes() for path in (self.server.folder / commit).iterdir()}
        tags = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "tree":
            listing = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            return self.answer(200, body=json.dumps(listing).encode())
        if action != "resolve":
            about = {"id": f"own/{name}", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, body=json.dumps(about).encode())
        if name == "gated":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": tags[wanted]}, files[wanted])

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(space, monkeypatch):
    random_model("bert", vocab_size=40).save_pretrained(OLD)
    random_model("bert", vocab_size=50).save_pretrained(NEW)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, address = space.folder, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(space.folder / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield address
        server.shutdown()


def test_a_revision_pins_the_files(space, hub, monkeypatch):
    for pin, size in {"": 50, "@v1": 40, f"@{OLD}": 40, "@refs/pr/1": 40, "@main": 50}.items():
        space.run(f"convert_from_huggingface --input_model_path hf:own/open{pin} --output_model_path ours.bin")
        assert read_checkpoint("ours.bin").about["config"]["vocab_size"] == size
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_checkpoint("hf:own/open@v1").about["config"]["vocab_size"] == 40


def test_a_model_that_cannot_be_fetched_says_what_to_do(space, hub):
    advice = {
        "gated": f"is gated: ask for access at {hub}/own/gated, then run `hf auth login`",
        "missing": "check its spelling; if it is private, run `hf auth login`",
        "forbidden": "refused access: run `hf auth login`",
        "open@v2": "has no branch, tag or commit 'v2'",
        "open@": "must follow the @",
    }
    for name, expected in advice.items():
        assert expected in space.error(
            f"convert_from_huggingface --input_model_path hf:own/{name} --output_model_path o"
        )
