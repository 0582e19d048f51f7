"""A thread that owns a GL context, so that any thread can use it and the caller's own context is never touched."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from glinfer.backend.forks import refuse_fork
from glinfer.errors import BackendError

_Result = TypeVar("_Result")
_serving = threading.local()
_PATIENCE_SECONDS = 0.5


def stop_if_interrupted() -> None:
    """On a worker's thread, raise if the caller has stopped waiting. Long work calls this between its steps."""
    if getattr(_serving, "abandoned", None):
        raise KeyboardInterrupt


class Worker:
    """Runs functions in order on one daemon thread."""

    #: For a backend that is about to use a driver on the caller's own thread.
    refuse_fork = staticmethod(refuse_fork)

    def __init__(self, name: str) -> None:
        refuse_fork()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Run a function on the thread and wait. After Ctrl-C it runs on until it calls `stop_if_interrupted`."""
        refuse_fork()
        if threading.get_ident() == self._thread.ident:
            return function()
        done = threading.Lock()
        done.acquire()
        outcome: list[Any] = [None, None]
        abandoned: list[bool] = []

        def job() -> None:
            _serving.abandoned = abandoned
            try:
                outcome[0] = function()
            except BaseException as error:
                outcome[1] = error
            _serving.abandoned = None
            done.release()

        try:
            self._jobs.put(job)
            while not done.acquire(timeout=_PATIENCE_SECONDS if self._thread.is_alive() else 0):
                if not self._thread.is_alive() and done.locked():
                    raise BackendError("the device has been shut down")
        except BaseException:
            abandoned.append(True)
            raise
        if outcome[1] is not None:
            raise outcome.pop()
        result: _Result = outcome[0]
        return result

    def post(self, function: Callable[[], object]) -> None:
        """Run a function later, between calls. Safe in a finalizer, whichever thread collects."""

        def job() -> None:
            try:
                function()
            except BackendError:
                return  # nothing can be freed on a device that is lost
            except Exception:
                logging.getLogger("glinfer").exception("could not free something on the device")

        self._jobs.put(job)

    def stop(self) -> None:
        """Finish what is queued, and end the thread."""
        self._jobs.put(None)
        if self._thread.is_alive() and threading.get_ident() != self._thread.ident:
            self._thread.join()

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # or it would keep its session alive until the next one
