"""`revision=`, "owner/repository:Q4_K_M" and the other ways to name a model, against a made-up hub on the loopback."""

import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import urllib.parse

import numpy as np
import pytest

pytest.importorskip("gguf")
pytest.importorskip("huggingface_hub")

from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.formats import load_weights, safetensors
from gpucore.formats.files import Folder
from gpucore.formats.gguf import GGUF
from gpucore.formats.sources import open_model
from support.gguf_models import write_file

OLD, NEW = "1" * 40, "2" * 40
REVISIONS = {"main": NEW, "v1": OLD, "refs/pr/7": OLD, OLD[:8]: OLD, OLD: OLD, NEW: NEW}
WHOLE = (
    "m-Q4_K_M.gguf", "m.q4_k.gguf", "m_q4_0.gguf", "m-Q4_0_4_4.gguf", "m-BF16.gguf", "m-f16.gguf", "mmproj-m-F16.gguf",
    "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "unmarked.gguf", "bare",
    "m-imatrix.gguf",
)  # fmt: skip
# The files of those repositories that do not have them all.
ONLY = {
    "single": "m-Q4_K_M.gguf|mmproj|imatrix|config.json",
    "split": "Q8_0/",
    "several": "Q8_0/|m-Q4_K_M.gguf|mmproj|unmarked",
    "projector": "mmproj",
}
# One process for every case, since the hub's client is slow to import.
CLIENT = """
import sys
from gpucore.formats import load_weights
from gpucore.formats.sources import open_model

def gguf(name, revision=None):
    file = open_model(name, revision)
    return file.path.name, file.metadata["commit"][0], len(file.tensors)

for line in sys.stdin:
    try:
        answer = eval(line)
    except ValueError as error:
        answer = error
    print(" ".join(str(answer).split()), flush=True)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Repositories have the files in the folder of each commit."""

    def do_GET(self):
        self.server.requests += 1
        path = urllib.parse.urlsplit(self.path).path.removeprefix("/api/models")
        _, owner, repo, action, revision, *name = path.split("/")
        commit = REVISIONS.get(urllib.parse.unquote(revision))
        if self.server.refusing:
            return self.answer(403, {})
        if (owner, repo) == ("sentence-transformers", "scorer") or repo == "absent":
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        root = self.server.root / commit
        names = [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]
        names = [each for each in names if re.search(ONLY.get(repo, ""), each)]
        if action == "tree":
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return self.answer(200, {}, json.dumps(entries).encode())
        if "/".join(name) not in names:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = root.joinpath(*name).read_bytes()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def write_commit(root, commit):
    (root / "Q8_0").mkdir(parents=True)
    tensors = dict.fromkeys("ab", (np.zeros(4, np.float32), "F32"))
    for name in WHOLE:
        write_file(root / name, {"commit": commit}, tensors)
    write_file(root / "Q8_0/m.gguf", {"commit": commit}, tensors, split=1)
    safetensors.write(root / "model.safetensors", {"commit": np.array([int(commit[0])], np.int32)})
    (root / "config.json").write_text(commit[0])


@pytest.fixture(scope="module")
def running_hub(tmp_path_factory):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests = tmp_path_factory.mktemp("hub"), 0
        for commit in (OLD, NEW):
            write_commit(server.root / commit, commit)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(server.root / "home")}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, **pipes) as client:

            def ask(code):
                print(code, file=client.stdin, flush=True)
                return client.stdout.readline().strip()

            server.ask = ask
            yield server
        server.shutdown()


@pytest.fixture
def hub(running_hub):
    running_hub.refusing = False
    return running_hub


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("Q4_K", "m.q4_k.gguf"),
        ("Q4_0", "m_q4_0.gguf"),
        ("bf16", "m-BF16.gguf"),
        ("F16", "m-f16.gguf"),
        ("Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        ("Q8_0", "m-00001-of-00002.gguf"),
        ("a-Q6_K.gguf", "a-Q6_K.gguf"),
        ("bare", "bare"),
    ],
)
def test_a_quantisation_chooses_the_file(hub, wanted, name):
    assert hub.ask(f"gguf('acme/chosen:{wanted}')") == str((name, "2", 2))


def test_the_choices_are_listed(hub):
    assert hub.ask("gguf('acme/listed:Q6_K')").endswith("name one of a-Q6_K.gguf, b-Q6_K.gguf")
    assert hub.ask("gguf('acme/listed:Q5_K_M')").endswith(
        "no Q5_K_M model; it has unmarked.gguf, BF16, F16, Q4_0, Q4_0_4_4, Q4_K, Q4_K_M, Q6_K, Q8_0, UD-Q2_K_XL, "
        "UD-Q4_K_M"
    )


@pytest.mark.parametrize(("repo", "name"), [("single", "m-Q4_K_M.gguf"), ("split", "m-00001-of-00002.gguf")])
def test_a_bare_repository_with_one_model_needs_no_more(hub, repo, name):
    assert hub.ask(f"gguf('acme/{repo}', 'v1')") == str((name, "1", 2))
    hub.refusing = True
    assert hub.ask(f"gguf('acme/{repo}', 'v1')") == str((name, "1", 2))


def test_one_with_several_lists_them_whatever_is_cached(hub):
    for _ in ("uncached", "cached"):
        assert hub.ask("gguf('acme/several')").endswith("name one of unmarked.gguf, Q4_K_M, Q8_0")
        assert "m-Q4_K_M.gguf" in hub.ask("gguf('acme/several:q4_k_m')")
    assert "config.json is missing" in hub.ask("gguf('acme/projector')")


@pytest.mark.parametrize(
    ("address", "digit"),
    [
        ("hf.co/acme/single", "2"),
        ("hf.co/acme/pasted:q4_k_m", "2"),
        ("https://huggingface.co/acme/single/ ", "2"),
        ("https://huggingface.co/acme/single.git", "2"),
        ("HTTP://www.HuggingFace.co/acme/single/tree/v1#usage", "1"),
        ("https://huggingface.co/acme/pasted?show_file_info=m-Q4_K_M.gguf", "2"),
        ("https://huggingface.co/acme/pasted/blob/refs%2Fpr%2F7/m-Q4_K_M.gguf", "1"),
        ("huggingface.co/acme/pasted/resolve/refs/pr/7/m-Q4_K_M.gguf?download=true", "1"),
    ],
)
def test_an_address_names_a_model(hub, address, digit):
    for hub.refusing in (False, True):
        assert hub.ask(f"gguf({address!r})") == str(("m-Q4_K_M.gguf", digit, 2))


def test_an_address_and_a_revision(hub):
    assert hub.ask("open_model('hf.co/acme/pasted/tree/main', 'v1')") == "the hub repository acme/pasted at v1"
    assert "is at the revision v1, but" in hub.ask("open_model('hf.co/acme/pasted/tree/v1', 'v2')")
    assert "only part of a model" in hub.ask("open_model('hf.co/acme/pasted/blob/main/config.json?x=1')")


@pytest.mark.parametrize(("name", "owner"), [("mini-v1.5", "sentence-transformers"), ("scorer", "cross-encoder")])
def test_a_short_name_finds_its_owner(hub, name, owner):
    code = f"open_model({name!r}, owners=['sentence-transformers', 'cross-encoder'])"
    assert owner in hub.ask(f"{code}.file('model.safetensors')")
    requests = hub.requests
    assert hub.ask(code) == f"the hub repository {owner}/{name}"
    assert "does not exist" in hub.ask(f"open_model({name!r})")
    assert "does not exist" in hub.ask("open_model('absent.gguf', owners=['acme'])")
    assert hub.requests == requests
    assert "did not open as acme/absent" in hub.ask("open_model('absent', owners=['acme'])")


@pytest.mark.parametrize(("kind", "owner"), [("Embedder", "sentence-transformers"), ("Reranker", "cross-encoder")])
def test_each_kind_of_encoder_has_its_owner(hub, kind, owner):
    answer = hub.ask(f"__import__('gpucore.embedding').embedding.{kind}.load('absent', 'cpu')")
    assert f"did not open as {owner}/absent;" in answer


def test_the_cache_answers_without_the_hub(hub):
    answers = {wanted: hub.ask(f"gguf('acme/cached:{wanted}', 'v1')") for wanted in ("Q2_K_XL", "Q8_0")}
    hub.refusing, requests = True, hub.requests
    assert hub.ask("gguf('acme/cached:Q8_0', 'v1')") == hub.ask(f"gguf('acme/cached:q8_0', '{OLD}')") == answers["Q8_0"]
    assert hub.requests == requests
    assert hub.ask("gguf('acme/cached:Q2_K_XL', 'v1')") == answers["Q2_K_XL"]
    assert "it has Q8_0, UD-Q2_K_XL; listing the files" in hub.ask("gguf('acme/cached:F16', 'v1')")
    assert "on the hub failed" in hub.ask("gguf('acme/cached:Q8_0')")


@pytest.mark.parametrize("revision", [*REVISIONS, None])
def test_each_revision_gives_its_own_files(hub, revision):
    digit = REVISIONS.get(revision, NEW)[0]
    assert hub.ask(f"gguf('acme/revised:Q8_0', {revision!r})[1]") == digit
    assert hub.ask(f"open_model('acme/revised', {revision!r}).file('config.json').read_text()") == digit
    assert hub.ask(f"load_weights('acme/revised', 'cpu', revision={revision!r})['commit'].numpy()[0]") == digit


@pytest.mark.parametrize("revision", ["v2", "3" * 40])
def test_an_unknown_revision_is_named(hub, revision):
    assert f"has no branch, tag or commit {revision}" in hub.ask(f"open_model('acme/revised', '{revision}')")


@pytest.mark.parametrize("revision", ["", "../x", "/x", "a b", 7])
def test_what_cannot_be_a_revision(revision):
    with pytest.raises(InvalidArgument, match="branch, a tag or a commit"):
        Folder.of("acme/model", revision)


def test_a_model_on_disk_has_no_revisions(tmp_path):
    path = write_file(tmp_path / "m.gguf", {})
    for load in (lambda: GGUF.open(path, "v1"), lambda: load_weights(tmp_path, "cpu", revision="v1")):
        with pytest.raises(InvalidArgument, match="on disk"):
            load()


def test_a_folder_of_gguf_files_is_not_a_model(tmp_path):
    write_file(tmp_path / "m.gguf", {})
    with pytest.raises(FileFormat, match="name one"):
        open_model(tmp_path)
    with pytest.raises(FileFormat, match="does not exist"):
        open_model("models/absent.gguf")
