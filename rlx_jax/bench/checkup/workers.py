"""Runs tasks in other processes, so that one that crashes or hangs takes no other with it.

After a bad memory access, a CUDA context refuses all further work. Only a new process recovers.
"""

import concurrent.futures
import multiprocessing
import os
import queue
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Outcome = dict[str, Any]
"""A task's own result, or else a "status" of "failed" with an "error", or of "not reached"."""

LONGEST = 150
"""A task that takes more seconds than this is taken to hang."""


class Task(NamedTuple):
    name: str
    function: Callable[..., Outcome]
    args: tuple[object, ...] = ()


def _start() -> None:
    # Several workers may share one GPU, and PyTorch needs room beside JAX.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.


def _run(task: Task) -> Outcome:
    try:
        return task.function(*task.args)
    except Exception as error:  # Compilers raise many types, and some of them cannot be pickled.
        message = f"{type(error).__name__}: {error}"
        return {"status": "failed", "error": message, "traceback": traceback.format_exc()}


class Worker:
    """One process, which is replaced after any failure."""

    def __init__(self) -> None:
        self._pool: concurrent.futures.ProcessPoolExecutor | None = None
        self._pid = 0

    def run(self, task: Task, deadline: float) -> Outcome:
        """Runs a task. `deadline` is on the clock of `time.monotonic`."""
        start = time.monotonic()
        try:
            if self._pool is None:
                context = multiprocessing.get_context("spawn")
                self._pool = concurrent.futures.ProcessPoolExecutor(1, context, _start)
                self._pid = self._pool.submit(os.getpid).result()
            outcome = self._pool.submit(_run, task).result(min(deadline - start, LONGEST))
        except concurrent.futures.BrokenExecutor:
            outcome, self._pid = {"status": "failed", "error": "its process crashed"}, 0
        except TimeoutError:
            hung = {"status": "failed", "error": f"it had not ended after {LONGEST} s"}
            outcome = hung if deadline - start > LONGEST else {"status": "not reached"}
        if outcome["status"] in ("failed", "not reached"):
            self.close()
        return {"name": task.name, **outcome, "seconds": round(time.monotonic() - start, 1)}

    def close(self) -> None:
        pool, pid, self._pool, self._pid = self._pool, self._pid, None, 0
        if pool is not None:
            if pid:
                os.kill(pid, signal.SIGTERM)
            pool.shutdown(cancel_futures=True)


def run_all(
    tasks: Sequence[Task],
    workers: Sequence[Worker],
    last_start: float,
    deadline: float,
    report: Callable[[Outcome], None],
) -> None:
    """Runs the tasks in order and reports each. Any that cannot start by `last_start` is left."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(task: Task) -> Outcome:
        if time.monotonic() > last_start:
            return {"name": task.name, "status": "not reached"}
        worker = idle.get()
        try:
            return worker.run(task, deadline)
        finally:
            idle.put(worker)

    threads = concurrent.futures.ThreadPoolExecutor(len(workers))
    try:
        for outcome in threads.map(run, tasks):
            report(outcome)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
