import http.server
import os
import subprocess
import sys
import threading

import pytest

from gpucore.core.errors import FeatureNotSupported, FileFormat, InvalidArgument
from gpucore.formats.extras import require
from gpucore.formats.files import Folder, check_size, locate, map_file, read_json

COMMIT = "1" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """One repository with one file."""

    def do_HEAD(self):
        self.server.requests += 1
        found = self.path == "/acme/model/resolve/main/sub/config.json"
        self.send_response(200 if found else 404)
        if not found and "mirror" not in self.path:
            self.send_header("X-Error-Code", "EntryNotFound" if "/model/" in self.path else "RepoNotFound")
        for header, value in {"X-Repo-Commit": COMMIT, "ETag": '"abc"', "Content-Length": "8"}.items():
            self.send_header(header, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b'{"a": 1}')

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_SYMLINKS": str(int(sys.platform == "win32")),  # most users there may make none
            "NO_PROXY": "127.0.0.1",
        }
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | settings

        def run(code):
            command = [sys.executable, "-c", f"import os, sys; from gpucore.formats.files import *; {code}"]
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            return result.stdout.strip() or result.stderr.splitlines()[-1]

        server.run = run
        yield server
        server.shutdown()


def test_a_hub_file_is_fetched_once_and_then_needs_no_client(hub):
    code = (
        "folder, name = locate('acme/model:sub/config.json'); "
        "print(read_json(folder.file(name)), folder.find('absent'), 'huggingface_hub.file_download' in sys.modules)"
    )
    assert hub.run(code) == "{'a': 1} None True"
    requests = hub.requests
    assert hub.run(code) == "{'a': 1} None False"
    assert hub.requests == requests


def test_offline_a_file_is_absent_only_if_that_is_known(hub, tmp_path):
    cache = tmp_path / "hub/models--acme--mirror"
    for name, content in {"refs/main": "abc", "snapshots/abc/config.json": "{}"}.items():
        (cache / name).parent.mkdir(parents=True)
        (cache / name).write_text(content)
    find = "print(Folder.of('acme/mirror').find('{}'))".format
    offline = "os.environ['HF_HUB_OFFLINE'] = '1'; "
    assert hub.run(find("asked")) == hub.run(offline + find("asked")) == "None"
    assert "from the hub failed" in hub.run(offline + find("unasked"))
    (cache / "snapshots/abc/.gitattributes").touch()
    assert hub.run(offline + find("unasked")) == "None"


def test_hub_failures_are_named(hub):
    assert "x is missing from the hub repository acme/mirror" in hub.run("Folder.of('acme/mirror').file('x')")
    code = "\ntry: Folder.of('acme/typo').find('x')\nexcept ValueError as error: print(error)"
    assert "acme/typo is not on disk, and fetching its x from the hub failed" in hub.run(code)


def test_what_is_on_disk_wins_over_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme/model").mkdir(parents=True)
    (tmp_path / "acme/model/config.json").write_bytes(b'\xef\xbb\xbf{"a": 1}\r\n')
    folder = Folder.of("acme/model")
    assert read_json(folder.file("config.json")) == {"a": 1}
    assert folder.find("other.json") is None
    assert locate("acme/model/config.json") == (folder, "config.json")


@pytest.mark.parametrize("name", ["../secret", "/etc/hostname", "a/../../b"])
def test_a_model_cannot_name_files_outside_its_folder(tmp_path, name):
    with pytest.raises(FileFormat, match="outside"):
        Folder.of(tmp_path).find(name)


@pytest.mark.parametrize("name", ["absent.gguf", "models/absent.gguf", "~nobody-at-all/x", "nul\0", "x" * 5000])
def test_a_missing_file(name):
    with pytest.raises(FileFormat, match="does not exist"):
        locate(name)


def test_other_wrong_names(tmp_path):
    with pytest.raises(FileFormat, match="neither a folder nor a hub name"):
        Folder.of(tmp_path / "absent")
    with pytest.raises(InvalidArgument, match="NoneType"):
        locate(None)
    with pytest.raises(FileFormat, match="not a file"):
        map_file(tmp_path)
    with pytest.raises(FileFormat, match="cannot be read"):
        map_file(tmp_path / "absent")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n", "LFS pointer.*git lfs pull"),
        (b"", "empty"),
        (b'{"a": ', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=["pointer", "empty", "cut", "nested"],
)
def test_wrong_contents(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(FileFormat, match=f"config.json.*{message}"):
        read_json(tmp_path / "config.json")


def test_a_cut_off_file_gives_both_sizes(tmp_path):
    with pytest.raises(FileFormat, match="expected 2,000 bytes, found 1,999"):
        check_size(tmp_path, 2000, 1999)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(FeatureNotSupported, match=r"tokenizers.*\[models\]"):
        require("tokenizers")
