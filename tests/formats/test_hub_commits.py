"""A model's files all come from one commit, whatever part of them is in the cache."""

import http.server
import os
import subprocess
import sys
import threading

import pytest

OLD, NEW = "1" * 40, "2" * 40
# One process for every case, since the hub's client is slow to import. A file holds the commit that it is from.
CLIENT = """
import sys
from gpucore.formats.files import Folder
for line in sys.stdin:
    repo, *names = line.split()
    folder = Folder(repo)
    try:
        paths = [folder.find(name.strip("?"), rare="?" in name) for name in names]
        print(*(path and path.read_text()[0] for path in paths), flush=True)
    except ValueError as error:
        print(error, flush=True)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Main has moved on from OLD, which the owners "squashed" and "mirror" no longer have."""

    def do_HEAD(self):
        _, owner, _, _, revision, name = self.path.split("/")
        self.commit = NEW if revision == "main" else revision
        if owner == "down":
            self.close_connection = True
            return
        gone = self.commit == OLD and owner != "acme"
        absent = name == "absent" or (name == "added" and self.commit == OLD)
        self.send_response(404 if gone or absent else 200)
        if owner != "mirror" and (gone or absent):
            self.send_header("X-Error-Code", "RevisionNotFound" if gone else "EntryNotFound")
        if not gone:
            self.send_header("X-Repo-Commit", self.commit)
        self.send_header("ETag", f'"{name}{self.commit}"')
        self.send_header("Content-Length", "40")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.commit.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def find(tmp_path_factory):
    """Looks for files in a repository of which only "first" is cached, from the old commit."""
    pytest.importorskip("huggingface_hub")
    home = tmp_path_factory.mktemp("home")

    def find(repo, names):
        for name in ("refs/main", f"snapshots/{OLD}/first"):
            (path := home / "hub" / f"models--{repo.replace('/', '--')}" / name).parent.mkdir(parents=True)
            path.write_text(OLD)
        print(repo, names, file=client.stdin, flush=True)
        return client.stdout.readline().strip()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, **pipes) as client:
            yield find
        server.shutdown()


def test_the_rest_comes_from_the_cached_commit(find):
    assert find("acme/a", "first second added absent third?") == "1 1 None None 1"


def test_a_model_that_starts_with_a_download_comes_from_the_newest(find):
    assert find("acme/b", "added first absent") == "2 2 None"


@pytest.mark.parametrize("owner", ["squashed", "mirror"])
def test_a_commit_that_is_gone_is_not_taken_for_an_absent_file(find, owner):
    assert "no longer serves; delete" in find(f"{owner}/a", "first second")


def test_a_rare_file_does_not_stop_a_cached_model_while_the_hub_is_out_of_reach(find):
    assert find("down/a", "first second? third?") == "1 None None"
