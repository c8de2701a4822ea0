"""Runs the requests of a decoupled model side by side: bounded, cancellable, and each ended exactly once."""

import json
import threading
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import triton_python_backend_utils as triton

# Triton has no call-back for a cancellation. Each look costs a message to its main process for each request.
_POLL_SECONDS = 0.1

# By name, since Triton fills its module in only after it has imported the model.
Code = Literal["INVALID_ARG", "UNAVAILABLE", "INTERNAL", "CANCELLED"]


class Chunk(NamedTuple):
    text: str
    details: dict[str, Any] | None = None  # only in the last


class Failure(Exception):
    """Ends one request. The client gets the message, and the `TritonError` code."""

    def __init__(self, message: str, code: Code = "INVALID_ARG") -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.code: Code = code


def setting(arguments: dict[str, str], name: str) -> str:
    """One of the `parameters` in config.pbtxt."""
    return str(json.loads(arguments["model_config"])["parameters"][name]["string_value"])


def refuse_parameters(parameters: dict[str, Any]) -> None:
    """Triton's /generate makes a request parameter of each key that names no input."""
    if parameters:
        names = ", ".join(f"`{name}`" for name in parameters)
        raise Failure(f"unknown parameter {names}; this model takes only the input tensors in its metadata")


def text_tensor(name: str, text: str) -> Any:
    return triton.Tensor(name, np.array([text.encode()], dtype=object))


class Job:
    """One request, from its arrival to its last response."""

    def __init__(self, request: Any) -> None:
        self.request = request
        self.parameters: dict[str, Any] = json.loads(request.parameters())
        self.cancelled = False
        self._interrupt: Callable[[], None] | None = None
        self._sender = request.get_response_sender()
        self._ended = False
        self._lock = threading.RLock()  # Triton frees what is behind the sender at the last response

    def send(self, text: str) -> None:
        with self._lock:
            self._deliver(Chunk(text), flags=0)

    def end(self, last: Chunk | Failure | None) -> None:
        with self._lock:
            self._ended = True
            self._deliver(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def on_cancel(self, interrupt: Callable[[], None]) -> None:
        """`interrupt` must make the work end soon. It is called at most once, from any thread."""
        with self._lock:
            self._interrupt = interrupt
            if self.cancelled:
                interrupt()

    def cancel(self) -> None:
        with self._lock:
            if not (self.cancelled or self._ended):
                self.cancelled = True
                if self._interrupt:
                    self._interrupt()

    def poll(self) -> None:
        with self._lock:
            if not (self.cancelled or self._ended) and self._sender.is_cancelled():
                self.cancel()

    def _deliver(self, content: Chunk | Failure | None, flags: int) -> None:
        response = None if content is None else self._response(content)
        # `send` drops unrequested outputs without the GIL, so its reference must not be their last.
        _outputs = response.output_tensors() if response else None
        self._sender.send(response, flags=flags)

    def _response(self, content: Chunk | Failure) -> Any:
        if isinstance(content, Failure):
            code = getattr(triton.TritonError, content.code)
            return triton.InferenceResponse(error=triton.TritonError(str(content), code))
        # Both outputs are always there, since an ensemble waits for all of them.
        details = text_tensor("details", json.dumps(content.details, ensure_ascii=False))
        return triton.InferenceResponse([text_tensor("text_output", content.text), details])


def outcome(work: Callable[[Job], Chunk], job: Job) -> Chunk | Failure:
    """`work` sends every chunk but the last, which it returns."""
    last: Chunk | Failure
    try:
        last = work(job)
    except Failure as failure:
        last = failure
    except Exception as error:
        triton.Logger.log_error(traceback.format_exc())
        last = Failure(f"{type(error).__name__}: {error}", "INTERNAL")
    return Failure("the request was cancelled", "CANCELLED") if job.cancelled else last


class Jobs:
    """Gives each request a thread, in which it gets its `outcome`."""

    def __init__(self, work: Callable[[Job], Chunk], limit: int) -> None:
        self._work = work
        self._limit = limit
        self._slots = threading.BoundedSemaphore(limit)
        self._threads: dict[Job, threading.Thread] = {}
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()

    def start(self, job: Job) -> None:
        if not self._slots.acquire(blocking=False):
            message = f"overloaded: the limit is {self._limit} requests at once (--max-concurrent-requests)"
            return job.end(Failure(message, "UNAVAILABLE"))
        self._threads[job] = threading.Thread(target=self._run, args=(job,))
        try:
            self._threads[job].start()
        except RuntimeError as error:  # the system has no thread to spare
            del self._threads[job]
            self._slots.release()
            job.end(Failure(f"overloaded: {error}", "UNAVAILABLE"))

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        threads = self._threads.copy()
        for job in threads:
            job.cancel()
        for thread in threads.values():
            thread.join()

    def _run(self, job: Job) -> None:
        last = outcome(self._work, job)
        self._slots.release()  # first, as the client may send its next request the moment that this one ends
        try:
            job.end(last)
        finally:
            del self._threads[job]

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            for job in self._threads.copy():
                try:
                    job.poll()
                except Exception:  # the other requests still need watching
                    triton.Logger.log_error(traceback.format_exc())
