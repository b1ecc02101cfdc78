"""Against an S3 server and a web server that these tests start on the loopback interface."""

import os
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app

from tests.support.runs import SMALL, contents, series, train
from tests.support.servers import serve, start_s3
from tests.support.sources import captions
from tests.support.videos import tar_folder, write_clips
from videodit import UserError
from videodit.cli.main import main
from videodit.core.errors import RunError
from videodit.files import remote


class FlakyStore:
    """Passes requests to moto, but breaks off some downloads of a tar half-way."""

    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.downloads, self.drops = 0, range(0)

    def __call__(self, environ, start_response):
        body = b"".join(self.moto(environ, start_response))
        if environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].endswith(".tar"):
            self.downloads += 1
            if self.downloads in self.drops:
                yield body[: len(body) // 2]
                environ["werkzeug.socket"].shutdown(2)
                return
        yield body


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(remote, "RETRY_DELAYS", [0] * 4)
    monkeypatch.setenv("VIDEODIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def store(monkeypatch):
    """The bucket `data`, holding packed tars under ours/ and one without an index under theirs/."""
    flaky = FlakyStore()
    server, flaky.client = start_s3(monkeypatch, "data", flaky)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)  # so that the retries seen are ours
    assert main(["pack", str(write_clips(Path("clips"), 6)), "ours", "--shard-mib", "0.01"]) == 0
    Path("theirs").mkdir()
    tar_folder(Path("theirs/a.tar"), Path("clips"))
    for file in [*Path("ours").iterdir(), Path("theirs/a.tar")]:
        flaky.client.upload_file(str(file), "data", str(file))
    yield flaky
    server.shutdown()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_on_s3_survives_dropped_connections_and_equals_a_local_one(store, workers):
    store.drops = {2, 3, 6}
    settings = ["data.keep_encoded=0", f"data.num_workers={workers}"]
    train("remote", "data.train=s3://data/ours/shard-{000000..000002}.tar", *settings)
    train("local", "data.train=ours", *settings)
    assert series("remote") == series("local")
    assert store.downloads > 6


def test_folders_globs_and_foreign_tars_are_downloaded_once(store):
    store.drops = {3}
    assert captions("s3://data/theirs/*.tar") == captions("theirs")
    assert captions("s3://data/ours") == captions("ours")
    downloads = store.downloads
    assert captions("s3://data/theirs/") == captions("theirs")
    assert store.downloads == downloads


def test_a_replaced_object_is_not_served_from_the_cache(store):
    assert captions("s3://data/theirs/a.tar")["clip0"] == "clip number 0"
    Path("clips/clip0.txt").write_text("clip number X")
    store.client.upload_file(str(tar_folder(Path("a.tar"), Path("clips"))), "data", "theirs/a.tar")
    assert captions("s3://data/theirs/a.tar")["clip0"] == "clip number X"


@pytest.mark.parametrize("cap", [0, 10_000])
def test_the_cache_stays_under_its_cap(store, monkeypatch, cap):
    monkeypatch.setenv("VIDEODIT_CACHE_GB", str(cap / 1e9))
    assert captions("s3://data/ours") == captions("ours")
    assert cap / 3 <= sum(block.stat().st_size for block in Path("cache/remote").iterdir()) <= cap


def test_a_full_cache_is_listed_once_for_many_blocks(monkeypatch, tmp_path):
    monkeypatch.setenv("VIDEODIT_CACHE_GB", "1e-5")
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    (tmp_path / "old").write_bytes(bytes(10_000))
    for number in range(110):
        assert remote._make_room(tmp_path, 5)
        (tmp_path / str(number)).write_bytes(bytes(5))
    assert len(listings) == 10 and not (tmp_path / "old").exists()


def test_an_outage_stops_the_run_rather_than_skipping_samples(store):
    store.drops = range(10**6)
    with pytest.raises(RunError, match="could not be read in 5 tries"):
        train("run", "data.train=s3://data/ours")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (
            "s3://data/ours/shard-{000000..000009}.tar",
            r"shard-000003\.tar \(from .*\) does not exist",
        ),
        ("s3://data/nothing-*.tar", "matches no tar"),
        ("nonsense://a.tar", "no known protocol"),
    ],
)
def test_a_remote_pattern_that_matches_nothing_is_an_error(store, pattern, message):
    with pytest.raises(UserError, match=message):
        captions(pattern)


@pytest.fixture
def web():
    """The URL of a server of the working directory, which has no range requests, and its GETs."""
    downloads = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            downloads.append(self.path)
            super().do_GET()

        def log_message(self, *line):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=os.curdir))
    tar_folder(Path("a.tar"), write_clips(Path("clips"), 4))
    yield serve(server), downloads
    server.shutdown()
    server.server_close()


def test_a_web_server_without_range_requests(web):
    url, _ = web
    assert captions(f"{url}/a.tar?signature=x") == captions("a.tar")
    with pytest.raises(UserError, match="does not exist"):
        captions(f"{url}/b.tar")


def test_a_url_that_is_signed_anew_is_the_same_data_and_no_signature_is_kept(web, capsys):
    url, downloads = web

    def signed(number):
        return f"data.train={url}/a.tar?X-Amz-Date={number}&X-Amz-Signature=hush{number}"

    train("run", signed(1), "trainer.max_steps=2")
    downloads.clear()
    train("run", signed(2), "trainer.max_steps=3")
    assert main(["encode", *SMALL, signed(3)]) == 0
    assert main(["inspect", *SMALL, signed(4)]) == 0
    assert main(["inspect", *SMALL, signed(5).replace("a.tar", "b.tar"), "--out=lost.html"]) == 2
    assert not [path for path in downloads if path.startswith("/a.tar?")]
    printed = "".join(capsys.readouterr())
    assert "resuming from step 2" in printed
    assert "hush" not in printed
    assert not [file for file, data in contents(".").items() if b"hush" in data + bytes(file)]


def test_urls_that_differ_in_more_than_their_signature_are_cached_apart():
    first, second = (remote.key_of(f"https://host/get?id={n}&sig=x", 10240, "") for n in (1, 2))
    assert first != second
