"""Programs in the sandbox are tried on a loopback socket and on temporary files that these tests create."""

import shutil
import signal
import socket
import subprocess
import sys
from functools import partial

import psutil
import pytest

from hf_codenet import UserError, load_model, repair
from tests.helpers import wait_until, write_files

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and shutil.which("bwrap")), reason="needs gcc and bwrap"
)
HEADERS = "".join(
    f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "unistd", "arpa/inet", "sys/prctl")
)


@pytest.fixture(scope="module")
def model():
    return load_model(threads=1)


@pytest.fixture
def run_program(model, tmp_path):
    """Return the result for the body of a `main` that is expected to print `ok`."""
    tests = write_files(tmp_path / "tests", {"1.in": "", "1.out": "ok"})

    def run(body, **options):
        text = f"{HEADERS}int main(void) {{ {body} return 0; }}\n"
        return repair(
            texts=text, model=model, tests=tests, max_attempts=1, test_timeout=0.2, **options
        ).files[0]

    return run


def list_processes(name):
    return [
        p
        for p in psutil.process_iter(["name", "status"])
        if p.info["name"] == name and p.info["status"] != "zombie"
    ]


def test_program_has_no_network_files_or_variables(run_program, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    secret = write_files(tmp_path, {"secret.h": "int secret;"}) / "secret.h"
    with socket.create_server(("127.0.0.1", 0)) as server:
        body = f"""
            struct sockaddr_in address = {{AF_INET, htons({server.getsockname()[1]})}};
            address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
            int is_connected = !connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, sizeof address);
            printf("%d%d%d%d", is_connected, !!fopen("{secret}", "r"),
                   !!fopen("{secret}.new", "w"), !!getenv("SECRET"));
        """
        assert run_program(body).failed_test.output == "0000" and not secret.with_suffix(".h.new").exists()
        assert run_program(body, sandbox=False).failed_test.output == "1110"
    assert "No such file" in run_program(f'\n#include "{secret}"\n').compile_error


@pytest.mark.parametrize(
    ("body", "failure"),
    [
        ("for (;;);", "timeout"),
        ("sleep(100);", "timeout"),
        ('for (;;) puts("x");', "output limit"),
        ("abort();", "crash"),
    ],
)
def test_limit_ends_program(body, failure, run_program):
    assert run_program(body).failed_test.failure == failure


def test_memory_and_processes_are_limited_and_children_end(run_program):
    body = """
        int count = 0;
        pid_t child = 1;
        prctl(PR_SET_NAME, "hf-test-child");
        while (count < 100 && (child = fork()) > 0) count++;
        if (child == 0) { setsid(); sleep(60); _exit(0); }
        if (count > 0 && count < 50 && !malloc(2UL << 30)) puts("ok");
    """
    assert run_program(body).status == "passed"
    wait_until(lambda: not list_processes("hf-test-child"), 10)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_program_outlives_command(signal_number, tmp_path):
    name = f"hf-test-{signal_number}"
    source = (
        f'{HEADERS}int main(void) {{ prctl(PR_SET_NAME, "{name}"); if (!fork()) setsid(); sleep(60); }}\n'
    )
    write_files(tmp_path, {"a.c": source, "t/1.in": "", "t/1.out": "ok"})
    command = [sys.executable, "-m", "hf_codenet", "repair", "a.c", "--tests", "t", "--test-timeout", "20"]
    # A shell's background job inherits an ignored SIGINT.
    restore_interrupt = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=restore_interrupt) as process:
        wait_until(lambda: len(list_processes(name)) == 2)
        process.send_signal(signal_number)
    wait_until(lambda: not list_processes(name), 10)
    assert process.returncode in (130, -signal.SIGKILL)


def test_tests_need_sandbox_but_compiling_does_not(run_program, model, monkeypatch, caplog):
    find_program = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "bwrap" else find_program(name))
    with pytest.raises(UserError, match="--no-sandbox"):
        run_program('puts("ok");')
    assert (
        repair(texts="int x;", model=model).files[0].status == "passed" and "without a sandbox" in caplog.text
    )
