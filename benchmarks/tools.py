import json
import multiprocessing
import os
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import fsspec
import numpy as np
import psutil

from tests.support import servers
from tests.support.link import Link

MIB = 1 << 20
LINK_BYTES_PER_SECOND = 10_000_000


def timed(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def in_own_process(function, *arguments):
    """So that no measurement inherits another's heap."""
    results = multiprocessing.SimpleQueue()
    process = multiprocessing.get_context("fork").Process(target=lambda: results.put(json.dumps(function(*arguments))))
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"The benchmark ended with status {process.exitcode}.")
    return json.loads(results.get(), parse_float=lambda text: round(float(text), 3))


def warm_memory(size):
    """A VM gives free pages back to its host, and those cost up to 20 times more to touch. Arms must start alike."""
    np.ones(size, np.uint8)


def resident():
    return psutil.Process().memory_info().rss


@contextmanager
def peak_memory():
    """Gives a function that tells the most resident memory so far, above that at the start."""
    base, done = resident(), threading.Event()
    peak = [base]

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], resident())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: max(peak[0], resident()) - base
    finally:
        done.set()


@contextmanager
def bucket(kind, bytes_per_second=LINK_BYTES_PER_SECOND, *, gives_way=False):
    """A URL on a local server, behind a link that runs in a process of its own.

    With `gives_way`, both get only the time that nothing else wants, as if they were on another machine.
    """
    with tempfile.TemporaryDirectory() as folder:
        server, ports = servers.start(kind, Path(folder)), multiprocessing.SimpleQueue()

        def serve():
            if gives_way:
                for process in (psutil.Process(), psutil.Process(server.process.pid)):
                    for thread in process.threads():
                        os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
            ports.put(Link(server.port, bytes_per_second=bytes_per_second).port)
            threading.Event().wait()

        link = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
        link.start()
        try:
            place = server.place("bench", port=ports.get())
            fsspec.config.conf.update(dict.fromkeys(("az", "abfs") if kind == "azure" else ("s3",), place.options))
            yield place.url
        finally:
            link.kill()
            server.stop()
