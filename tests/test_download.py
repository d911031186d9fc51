import gzip
import hashlib
import time
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from hf_codenet import UserError, evaluate, load_corpus, train
from hf_codenet.corpus import codenet, download
from hf_codenet.errors import TrainingInterrupted
from tests.helpers import TINY_MODEL_OPTIONS, build_tar_archive, build_token_files, format_json_lines


@pytest.fixture
def download_server(start_server, sample_sources, tmp_path, monkeypatch):
    """A server that takes one entry of `actions` for each request, and succeeds once they are used up."""
    body = build_tar_archive(build_token_files(sample_sources))
    server = SimpleNamespace(
        body=body, actions=[], ranges=[], etag_prefix="", cache_directory=tmp_path / "cache"
    )
    monkeypatch.setattr(download.constants, "HF_ASSETS_CACHE", server.cache_directory)
    monkeypatch.setattr(download, "RETRY", download.RETRY.new(backoff_factor=0.01))
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1.0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            action = server.actions.pop(0) if server.actions else "success"
            etag = f'{server.etag_prefix}"{hashlib.sha1(server.body).hexdigest()}"'
            server.ranges.append(self.headers["Range"])
            if isinstance(action, int) or self.headers["If-None-Match"] == etag:
                return self.send_error(action if isinstance(action, int) else 304)
            is_range = (
                self.headers["Range"] and action != "restart" and "W/" not in self.headers.get("If-Range", "")
            )
            body = b"<html>Sign in</html>" if "page" in action else server.body
            body = (
                gzip.compress(body)
                if action == "gzip"
                else body[int(self.headers["Range"][6:-1]) if is_range else 0 :]
            )
            self.send_response(206 if is_range else 200)
            self.send_header("ETag", etag)
            self.send_header("Content-Type", "text/html" if action == "page" else "application/octet-stream")
            if action == "gzip":
                self.send_header("Content-Encoding", "gzip")
            if action != "no length":
                self.send_header("Content-Length", len(body))
            self.end_headers()
            if action == "stall":
                return time.sleep(1.5)
            self.wfile.write({"drop": body[:1000], "no length": body[: len(body) // 2]}.get(action, body))

    server.root_url = start_server(Handler)
    server.url = f"{server.root_url}/mlm.tar.gz"
    return server


def list_cached_files(server):
    return [path for path in server.cache_directory.rglob("*") if path.is_file()]


def test_cache_is_revalidated_online_and_used_offline(download_server, sample_sources):
    assert load_corpus(download_server.url).report.sha256 == hashlib.sha256(download_server.body).hexdigest()
    assert len(load_corpus(download_server.url)["test"]) == 40  # HTTP 304
    download_server.body = build_tar_archive(build_token_files(sample_sources[:190]))
    assert len(load_corpus(download_server.url)["test"]) == 30
    download_server.actions = [503] * 10
    assert len(load_corpus(download_server.url)["test"]) == 30


@pytest.mark.parametrize(
    ("actions", "expected_ranges"),
    [
        (["drop", "drop"], [None, "bytes=1000-", "bytes=2000-"]),
        (["drop", "restart"], [None, "bytes=1000-"]),
        ([429, 503, 500], [None] * 4),
        (["stall"], [None] * 2),
        (["gzip"], [None]),
    ],
)
@pytest.mark.parametrize("etag_prefix", ["", "W/"])
def test_download_retries_transient_errors(download_server, actions, expected_ranges, etag_prefix):
    download_server.actions, download_server.etag_prefix = list(actions), etag_prefix
    assert load_corpus(download_server.url).report.sha256 == hashlib.sha256(download_server.body).hexdigest()
    assert download_server.ranges == expected_ranges


@pytest.mark.parametrize(
    ("action", "expected_message"),
    [
        (404, "404"),
        (503, "503"),
        ("page", "HTML"),
        ("unlabelled page", "not an archive"),
        ("no length", "truncated"),
        ("stall", "timed out"),
    ],
)
def test_failed_download_names_cause_and_caches_nothing(download_server, action, expected_message):
    download_server.actions = [action] * 10
    with pytest.raises(UserError, match=expected_message):
        load_corpus(download_server.url)
    assert not list_cached_files(download_server)


def test_unverifiable_table_is_not_cached(download_server, caplog):
    download_server.body = format_json_lines(
        {"code": f"{name}();"} for name in ("free", "puts", "exit", "rand")
    ).encode()
    download_server.actions = ["no length"]
    url = f"{download_server.root_url}/export"
    assert sum(load_corpus(url).num_rows.values()) == 2
    assert "without a length" in caplog.text and not list_cached_files(download_server)
    assert sum(load_corpus(url).num_rows.values()) == 4


def test_codenet_uses_second_host_and_records_it(download_server, monkeypatch):
    monkeypatch.setattr(codenet, "CODENET_URLS", [download_server.url + ".gone", download_server.url])
    download_server.actions = [404]
    report = load_corpus().report
    assert (report.source, report.origin) == ("codenet", download_server.url)


def test_url_secrets_are_not_recorded_or_shown(download_server):
    url = download_server.url.replace("://", "://me:hunter2@") + "?key=hunter2"
    download_server.actions = [503] * 6
    with pytest.raises(UserError) as error:
        load_corpus(url)
    assert "hunter2" not in str(error.value)
    assert load_corpus(url).report.source == download_server.url
    assert not any(b"hunter2" in path.read_bytes() for path in list_cached_files(download_server))


def test_run_on_signed_url_resumes_from_cache(download_server, send_signal_at_step, tmp_path):
    send_signal_at_step(2)
    with pytest.raises(TrainingInterrupted):
        train(download_server.url + "?signature=1", tmp_path / "run", **TINY_MODEL_OPTIONS, max_steps=4)
    download_server.actions = [403] * 10
    assert train(output_dir=tmp_path / "run", resume=True)["training"]["steps"] == 4
    assert evaluate(tmp_path / "run").program_count == 40
