import contextlib
import gc
import io
import json
import os
import signal
import tempfile
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

from tests.fake_hub import TOKEN, FakeHub, build_handler

_HUB = FakeHub()
_SERVER = ThreadingHTTPServer(("127.0.0.1", 0), build_handler(_HUB))
threading.Thread(target=_SERVER.serve_forever, daemon=True).start()

# Before any Hugging Face import: no test may reach the real Hub, or the user's cache and login.
_HF_HOME = tempfile.TemporaryDirectory()
os.environ |= {"HF_HOME": _HF_HOME.name, "HF_ENDPOINT": f"http://127.0.0.1:{_SERVER.server_port}"}
os.environ |= {"HF_HUB_DISABLE_XET": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["HF_CODENET_CACHE"] = str(Path(_HF_HOME.name, "hf_codenet"))
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ["OMP_WAIT_POLICY"] = "passive"  # a launcher test's threads share the cores with other tests
for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_DATASETS_CACHE"):
    os.environ.pop(name, None)
os.environ["HF_HUB_ETAG_TIMEOUT"] = os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] = "30"

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

import hf_codenet  # noqa: E402
from hf_codenet.cli import main  # noqa: E402
from hf_codenet.constants import DATA_DIRECTORY  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def freeze_live_objects():
    """`Trainer` runs a full garbage collection, which would traverse every imported module in every run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def redirect_codenet_urls(monkeypatch):
    monkeypatch.setattr("hf_codenet.corpus.codenet.CODENET_URLS", [f"{os.environ['HF_ENDPOINT']}/no/mlm"])


@pytest.fixture
def hub(monkeypatch):
    """The fake Hub, empty, with the user `me` logged in."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield _HUB
    _HUB.reset()


@pytest.fixture(scope="session")
def reference_data_directory():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the reference data in ../shared/data is absent")
    return directory


@pytest.fixture(scope="session")
def sample_sources():
    return [json.loads(line)["code"] for line in (DATA_DIRECTORY / "sample.jsonl").read_text().splitlines()]


def train_on_sample(tmp_path_factory, **options):
    directory = tmp_path_factory.mktemp("runs") / "run"
    hf_codenet.train("sample", directory, **options)
    return directory


@pytest.fixture(scope="session")
def one_layer_model_directory(tmp_path_factory):
    """A finished run. Copy it before changing it."""
    options = {"hidden_size": 64, "heads": 4, "max_steps": 200, "batch_size": 8, "muon_rate": 0.02}
    return train_on_sample(tmp_path_factory, preset="every-token", **options)


@pytest.fixture(scope="session")
def two_layer_model_directory(tmp_path_factory):
    return train_on_sample(tmp_path_factory, layers=2, hidden_size=32, heads=2, max_length=64, max_steps=20)


@pytest.fixture(scope="session")
def lexeme_model_directory(tmp_path_factory):
    shape = {"layers": 2, "hidden_size": 32, "heads": 2, "feed_forward": 32, "max_length": 64}
    return train_on_sample(tmp_path_factory, tokenization="lexeme", max_steps=40, batch_size=8, **shape)


@pytest.fixture
def run_cli():
    def run(*arguments):
        stdout, stderr, status = io.StringIO(), io.StringIO(), 0
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            try:
                main([str(argument) for argument in arguments])
            except SystemExit as system_exit:
                status = system_exit.code
        return SimpleNamespace(status=status, stdout=stdout.getvalue(), stderr=stderr.getvalue())

    return run


@pytest.fixture
def send_signal_at_step(monkeypatch):
    """Make the next run raise a signal in this process during one step."""
    from hf_codenet.training.callbacks import ProgressBarCallback

    def schedule(step, signal_number=signal.SIGTERM):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == step - 1:
                monkeypatch.delattr(ProgressBarCallback, "on_step_begin")
                signal.raise_signal(signal_number)

        monkeypatch.setattr(ProgressBarCallback, "on_step_begin", on_step_begin)

    return schedule


@pytest.fixture
def start_server():
    """Start a loopback server with a handler class, and return its URL."""
    with contextlib.ExitStack() as stack:

        def start(handler_class):
            handler_class.log_message = lambda *arguments: None
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler_class))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start
