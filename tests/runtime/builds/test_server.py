"""examples/server under load, with four real workers."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading

import numpy as np

import compilespec
from support.building import build
from support.faults import ROOT


@contextlib.contextmanager
def server(folder):
    """Gives its port, and a function that waits for the next worker to start and gives its process id."""
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "app:app",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--workers",
        "4",
    ]
    command += [
        "--app-dir",
        ROOT / "examples/server",
        "--no-access-log",
        "--timeout-worker-healthcheck",
        "60",
    ]
    environment = os.environ | {"BUILD": str(folder)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(120, process.terminate)
        watchdog.start()

        def logged(pattern):
            return next(int(found[1]) for line in process.stderr if (found := re.search(pattern, line)))

        try:
            yield (
                logged(r"running on http://127.0.0.1:(\d+)"),
                lambda: logged(r"Started server process \[(\d+)"),
            )
        finally:
            watchdog.cancel()
            process.terminate()


def post(port, ids):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/", json.dumps({"input_ids": ids.tolist()}))
        return json.loads(connection.getresponse().read())


def test_answers_equal_serial_ones_while_the_build_is_rebuilt_and_a_worker_is_killed(tmp_path, shared_cache):
    folder = build(tmp_path / "encoder", tolerance=1e-4)
    requests = [np.random.default_rng(rows).integers(0, 50, (rows, 8)) for rows in (1, 2, 5, 17, 64)]
    with compilespec.launch(folder, cache=False) as serial:
        expected = [serial(each).tolist() for each in requests]
    is_over, verdicts, dropped = threading.Event(), [], []

    def load(port):
        for turn in range(2000):
            try:
                verdicts.append(post(port, requests[turn % 5]) == expected[turn % 5])
            except (ConnectionError, http.client.HTTPException):
                dropped.append(turn)
            if is_over.wait(0.01) and turn >= 40:
                return

    with server(folder) as (port, next_worker), concurrent.futures.ThreadPoolExecutor(4) as clients:
        workers = [next_worker() for _ in range(4)]
        loads = [clients.submit(load, port) for _ in range(4)]
        try:
            build(folder, tolerance=2e-4)
            os.kill(workers[0], signal.SIGKILL)
            build(folder, tolerance=1e-4)
            assert next_worker() not in workers
        finally:
            is_over.set()
        for each in loads:
            each.result()
        assert "call-mismatch" in post(port, np.zeros((1, 3), int))
    assert len(verdicts) >= 160 and all(verdicts)
    assert len(dropped) <= 4  # those that the killed worker had taken
