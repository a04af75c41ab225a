"""Run Python code from inside a compiled program, which evaluates the model on its behalf.

A callback that called JAX itself could deadlock, because it may hold one of the threads that JAX
would need. So the roles are reversed. The Python code runs on a thread of its own and uses only
NumPy. When it needs an evaluation, the callback returns that request to a loop in the compiled
program, which comes back with the answer.
"""

import itertools
import math
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmle.ir.program import Shape

Ask = Callable[[int, np.ndarray], np.ndarray]  # (the index of a service, a request) -> its answer
Task = Callable[[Ask, np.ndarray], np.ndarray]

DONE, NEW = -1, 0  # the service that stands for the end, and the number of a session not yet begun


class Service(NamedTuple):
    function: Callable[[Array], Array]
    request: Shape
    answer: Shape


class Opening(NamedTuple):
    """A first request to service 0, whose answer may make the task needless."""

    request: Array
    shortcut: Callable[[Array], tuple[Array, Array]]  # -> whether it does, and the result if so


def run_on_host(
    task: Task,
    argument: Array,
    result: Shape,
    services: Sequence[Service],
    opening: Opening | None = None,
) -> Array:
    """`task(ask, argument)`, whose `result` has the argument's type.

    After an `opening`, the task must begin by asking for that same request.
    """
    dtype = argument.dtype
    outgoing = max(map(math.prod, [result, *(service.request for service in services)]))
    incoming = max(math.prod(service.answer) for service in services)

    def serve(service: Service) -> Callable[[Array], Array]:
        return lambda message: _flat(service.function(_shaped(message, service.request)), incoming)

    def exchange(
        number: Array, answer: Array, argument_bits: Array
    ) -> tuple[np.int32, np.int32, np.ndarray]:
        answer_, given = (np.asarray(a).view(dtype).ravel() for a in (answer, argument_bits))
        if number == NEW:
            first = answer_ if is_opened else None
            session = _Session(task, given.reshape(shape), answer_shapes, first)
        else:
            session = _sessions[int(number)]
            session.answers.put(answer_)
        index, message = session.next_request()
        padded = np.zeros(outgoing, dtype)
        padded[: message.size] = message.ravel()
        return np.int32(session.number), np.int32(index), padded.view(np.uint32).reshape(words)

    # The callback must hold no tracers. Numbers cross as 32-bit words, because the thread that
    # runs a callback does not share the caller's x64 setting.
    shape, answer_shapes, is_opened = argument.shape, [s.answer for s in services], bool(opening)
    words = (outgoing, 2) if dtype.itemsize == 8 else (outgoing,)
    scalar = jax.ShapeDtypeStruct((), np.int32)
    reply = scalar, scalar, jax.ShapeDtypeStruct(words, np.uint32)

    def turn(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, index, message = state
        idle = [] if opening else [lambda _: jnp.zeros(incoming, dtype)]
        answer = lax.switch(index, [*map(serve, services), *idle], message)

        def call_back() -> tuple[Array, Array, Array]:
            bits = (lax.bitcast_convert_type(a, np.uint32) for a in (answer, argument))
            session, wanted, request = jax.pure_callback(exchange, reply, number, *bits)
            return session, wanted, lax.bitcast_convert_type(request, dtype)

        if not opening:
            return call_back()
        needless, found = opening.shortcut(_shaped(answer, services[0].answer))
        done = number, jnp.int32(DONE), _flat(found, outgoing)
        return lax.cond((number == NEW) & needless, lambda: done, call_back)

    first = _flat(opening.request, outgoing) if opening else jnp.zeros(outgoing, dtype)
    state = jnp.int32(NEW), jnp.int32(0 if opening else len(services)), first
    return _shaped(lax.while_loop(lambda state: state[1] != DONE, turn, state)[2], result)


def _flat(array: Array, length: int) -> Array:
    return jnp.pad(array.ravel(), (0, length - array.size))


def _shaped(flat: Array, shape: Shape) -> Array:
    return flat[: math.prod(shape)].reshape(shape)


_sessions: dict[int, _Session] = {}
_numbers = itertools.count()


class _Session:
    """One run of a task."""

    def __init__(
        self, task: Task, argument: np.ndarray, shapes: Sequence[Shape], first: np.ndarray | None
    ) -> None:
        self.number, self.shapes, self.first = 1 + next(_numbers) % 2**30, shapes, first
        self.requests = queue.SimpleQueue[tuple[int, np.ndarray] | BaseException]()
        self.answers = queue.SimpleQueue[np.ndarray]()
        _sessions[self.number] = self
        threading.Thread(target=self._run, args=(task, argument), daemon=True).start()

    def next_request(self) -> tuple[int, np.ndarray]:
        request = self.requests.get()
        if isinstance(request, BaseException):
            raise request
        return request

    def _run(self, task: Task, argument: np.ndarray) -> None:
        try:
            ending: tuple[int, np.ndarray] | BaseException = DONE, task(self._ask, argument)
        except BaseException as error:  # it is raised again in the callback
            ending = error
        del _sessions[self.number]
        self.requests.put(ending)

    def _ask(self, index: int, request: np.ndarray) -> np.ndarray:
        answer, self.first = self.first, None
        if answer is None:
            self.requests.put((index, request))
            answer = self.answers.get()
        return answer[: math.prod(self.shapes[index])].reshape(self.shapes[index]).copy()
