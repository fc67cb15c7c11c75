"""Against a server on loopback, with a small file standing in for D4RL's."""

import hashlib
import http.server
import subprocess
import sys
import threading
import time
import types

import pytest

from cdt_fast import load_dataset
from cdt_fast.data import d4rl
from cdt_fast.data.cache import cache_folder
from cdt_fast.errors import InputError
from cdt_fast.reporter import Reporter
from tests.helpers import episodes, tiny_trainer, write_hdf5

pytest.importorskip("pooch")
NAME, FILE = "walker2d-medium-replay-v2", "walker2d_medium_replay-v2.hdf5"
MIRROR = d4rl.ADDRESSES[0]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, behaviour, *_, name = self.path.split("/")
        self.server.requests.append(behaviour)
        content = self.server.content
        if behaviour == "missing" or name != FILE:
            return self.send_error(404)
        if len(self.server.requests) == 1 and behaviour == "busy":
            return self.send_error(503)
        if behaviour == "shaky":
            behaviour = "cut" if len(self.server.requests) == 1 else "good"
        body = {"wrong": content[::-1], "page": b"<html>Try later</html>"}.get(behaviour, content)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        time.sleep(1 if behaviour == "slow" else 0)
        self.wfile.write(body[: len(body) // 2] if behaviour == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    content = write_hdf5(tmp_path / "origin.hdf5", episodes([900, 900], 17, 6)).read_bytes()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.content, server.requests = content, []

    def offer(*behaviours):
        addresses = tuple(f"http://127.0.0.1:{server.server_port}/{x}/" for x in behaviours)
        monkeypatch.setattr(d4rl, "ADDRESSES", addresses)

    server.offer = offer
    offer("good")
    monkeypatch.setattr(d4rl, "HUB", f"http://127.0.0.1:{server.server_port}/missing")
    monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setitem(
        d4rl.FILES, NAME, d4rl.File(len(content), hashlib.sha256(content).hexdigest())
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("D4RL_DATASET_DIR", raising=False)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def cached_files():
    return [x for x in cache_folder().rglob("*") if x.is_file() and x.suffix != ".lock"]


def test_a_download_shows_progress_happens_once_and_supplies_its_task(server):
    class Bars(Reporter):
        def progress(self, phase, done, total, unit):
            shares.append(done / total)

    shares = []
    assert len(load_dataset(f"d4rl:{NAME}", reporter=Bars()).rewards) == 1800
    assert shares == sorted(shares) and shares[0] < shares[-1] == 1
    assert len(load_dataset(f"d4rl:{NAME}", end_flags="terminals").rewards) == 1800
    plan = tiny_trainer(f"d4rl:{NAME}", eval_episodes=0).plan
    assert (plan.env_id, plan.target_return, plan.holdout) == ("Walker2d-v4", 5000, 0)
    assert server.requests == ["good"]


def test_another_task_of_the_same_size_is_refused(server):
    with pytest.raises(InputError, match="recorded in Walker2d-v4, not HalfCheetah-v4"):
        tiny_trainer(f"d4rl:{NAME}", env="halfcheetah", eval_episodes=0)


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [("wrong", "wrong hash"), ("page", "error page"), ("cut", "was cut"), ("missing", "404")],
)
def test_a_bad_answer_is_never_cached_and_the_next_address_is_tried(behaviour, cause, server):
    server.offer(behaviour)
    with pytest.raises(InputError, match=cause):
        load_dataset(f"d4rl:{NAME}")
    assert not cached_files()
    server.offer(behaviour, "good")
    assert len(load_dataset(f"d4rl:{NAME}").rewards) == 1800


@pytest.mark.parametrize("behaviour", ["busy", "shaky"])
def test_a_passing_fault_gets_another_try(behaviour, server):
    server.offer(behaviour)
    assert len(load_dataset(f"d4rl:{NAME}").rewards) == 1800
    assert server.requests == [behaviour] * 2


def test_a_tls_fault_is_named(server, monkeypatch):
    monkeypatch.setattr(d4rl, "ADDRESSES", [d4rl.ADDRESSES[0].replace("http:", "https:")])
    with pytest.raises(InputError, match=r"TLS failed: \[SSL"):
        load_dataset(f"d4rl:{NAME}")


def test_hf_endpoint_replaces_the_mirrors_host(server, monkeypatch):
    assert MIRROR.startswith("{hub}/")  # so no real host is asked
    monkeypatch.setenv("HF_ENDPOINT", d4rl.ADDRESSES[0])
    monkeypatch.setattr(d4rl, "ADDRESSES", [MIRROR])
    assert len(load_dataset(f"d4rl:{NAME}").rewards) == 1800
    assert server.requests == ["good"]


def test_with_no_network_the_error_says_which_file_to_put_where(server, tmp_path):
    server.shutdown()
    server.server_close()
    home = tmp_path / ".d4rl/datasets"
    with pytest.raises(
        InputError, match=rf"(?s)Get {FILE}.*put it in {home}.*no connection.*refused"
    ):
        load_dataset(f"d4rl:{NAME}")
    home.mkdir(parents=True)
    (home / FILE).write_bytes(server.content)
    assert len(load_dataset(f"d4rl:{NAME}").rewards) == 1800


def test_a_users_damaged_copy_is_neither_used_nor_touched(server, tmp_path, monkeypatch):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    (tmp_path / FILE).write_bytes(b"half")
    assert len(load_dataset(f"d4rl:{NAME}").rewards) == 1800
    assert (tmp_path / FILE).read_bytes() == b"half"


def test_two_processes_download_once(server):
    server.offer("slow")
    code = (
        "from cdt_fast import load_dataset; from cdt_fast.data import d4rl\n"
        f"d4rl.ADDRESSES = {d4rl.ADDRESSES}; d4rl.FILES[{NAME!r}] = d4rl.{d4rl.FILES[NAME]}\n"
        f"print(len(load_dataset('d4rl:{NAME}', end_flags=FLAGS).rewards))"
    )
    # Two stores, so that only the download's own lock keeps the processes apart.
    commands = [[sys.executable, "-c", code.replace("FLAGS", x)] for x in ("()", "'terminals'")]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    assert [job.communicate()[0].strip() for job in jobs] == [b"1800", b"1800"]
    assert server.requests == ["slow"]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match="medium, medium-replay or medium-expert"):
        load_dataset("d4rl:ant-medium-v2")
