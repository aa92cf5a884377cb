"""Where jobs run: in this process, or on workers that each hold a copy of the study."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from worldgauge.checks.study import Study, no_progress
from worldgauge.errors import ModelError

Job = Callable[[Study], Any]
"""Its result depends on the study alone, and not on where or when it runs."""

TRIES = 3
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


class Pool:
    """Runs jobs one after another in this process."""

    def __init__(self, study: Study) -> None:
        self.study = study

    def results(self, jobs: Iterable[Job]) -> Iterator[Any]:
        """In the order of the jobs."""
        return (job(self.study) for job in jobs)


class WorkerDied(Exception):
    """The worker is gone, and starts afresh on its next job."""


class Worker(Protocol):
    def run(self, study: bytes, job: bytes) -> tuple[Any, float]:
        """Give what `run_packed` gives, or raise WorkerDied. The study is the same in every call."""
        ...

    def stop(self) -> None: ...


class WorkerPool(Pool):
    def __init__(self, study: Study, workers: list[Worker], threads: ThreadPoolExecutor) -> None:
        super().__init__(study)
        self._packed = _packed(replace(study, progress=no_progress))
        self._threads, self._ahead = threads, 2 * len(workers)
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self.stopping = False
        for worker in workers:
            self._idle.put(worker)

    def results(self, jobs: Iterable[Job]) -> Iterator[Any]:
        waiting: deque[Future[tuple[Any, float]]] = deque()
        for job in jobs:
            waiting.append(self._threads.submit(self._run, _packed(job)))
            if len(waiting) >= self._ahead:  # results wait in memory for their turn, so few may be ahead
                yield self._taken(waiting.popleft())
        while waiting:
            yield self._taken(waiting.popleft())

    def _taken(self, future: Future[tuple[Any, float]]) -> Any:
        result, model_seconds = future.result()
        if self.study.runner:
            self.study.runner.seconds += model_seconds
        return result

    def _run(self, job: bytes) -> tuple[Any, float]:
        worker = self._idle.get()
        try:
            for _ in range(TRIES):
                if self.stopping:
                    break
                try:
                    return worker.run(self._packed, job)
                except WorkerDied:
                    continue
        finally:
            self._idle.put(worker)
        raise ModelError(
            f"A worker died {TRIES} times on the same piece of work. The model may crash the interpreter or run out "
            "of memory: lower batch= or workers=, or run with workers=1 to see the fault."
        )


def _packed(value: Any) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ModelError(
            f"The model, the environment or a policy cannot be sent to a worker: {error}. Open files, locks and "
            "connections on first use instead of holding them, or run with workers=1."
        ) from None


_study: Study | None = None


def run_packed(study: bytes | None, job: bytes) -> tuple[Any, float]:
    """On a worker: the job's result and the seconds inside the model. The study is sent with the first job only."""
    import pickle  # of what our own parent process has just sent, never of a file

    global _study
    _study = pickle.loads(study) if study else _study
    assert _study is not None and _study.runner is not None  # noqa: PT018
    _study.runner.seconds = 0
    with _study.runner.running():
        return pickle.loads(job)(_study), _study.runner.seconds


class ProcessWorker:
    """A process with a pool of its own, since one death breaks a whole pool."""

    def __init__(self, threads: int) -> None:
        self._limits = dict.fromkeys(THREAD_VARIABLES, str(threads))
        self._executor: Any = None

    def run(self, study: bytes, job: bytes) -> tuple[Any, float]:
        from loky import ProcessPoolExecutor
        from loky.process_executor import TerminatedWorkerError

        fresh = self._executor is None
        if fresh:
            self._executor = ProcessPoolExecutor(
                1, initializer=_follow, initargs=(os.getpid(),), env=self._limits
            )
        try:
            return self._executor.submit(run_packed, study if fresh else None, job).result()
        except TerminatedWorkerError:
            self.stop()
            raise WorkerDied from None

    def stop(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """Exit with the parent, even where that is killed outright."""
    # The pool would otherwise restart a worker whose memory has grown, and the study would be lost.
    from loky import process_executor

    process_executor._USE_PSUTIL = False

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def open_pool(study: Study, count: int) -> Iterator[Pool]:
    if count == 1:
        yield Pool(study)
        return
    from loky import cpu_count

    share = max(1, cpu_count() // count)
    limit = os.environ.get("OMP_NUM_THREADS", "")
    workers: list[Worker] = [
        ProcessWorker(min(share, int(limit)) if limit.isdecimal() else share) for _ in range(count)
    ]
    with ThreadPoolExecutor(count) as threads:
        pool = WorkerPool(study, workers, threads)
        try:
            yield pool
        finally:
            pool.stopping = True
            for worker in workers:
                worker.stop()
