"""Several hosts, joined by JAX's coordination service, which also ends them all when one falls silent."""

import importlib.util
import itertools
import json
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax._src import distributed, xla_bridge  # JAX has no public way to these, and its versions are bounded

from mesh_dalle.cloud.service.state import COORDINATOR_PORT
from mesh_dalle.engines.xla.devices import short_errors
from mesh_dalle.engines.xla.trainer import STEPS_AHEAD
from mesh_dalle.errors import ending_of
from mesh_dalle.runtime import console, exits, library_logs
from mesh_dalle.runtime.processes import ALONE, Processes, Rendezvous

JOIN_SECONDS = 600
SILENT_SECONDS = 60  # a host that has sent no heartbeat for this long is dead
_FOR_EVER_MS = 365 * 86_400_000  # a live host may be busy for hours, and a dead one is noticed anyway
_ENDING = "mesh-dalle/ending"

T = TypeVar("T")


def _interruptibly(call: Callable[[], T]) -> T:
    """Python's signal handlers do not run while the main thread waits inside the client."""
    result = Future[T]()

    def work() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result.result()


class JaxProcesses(Processes):
    def __init__(self, channel: str = "main") -> None:
        self._channel, state = channel, distributed.global_state
        self.index, self.count = state.process_id, state.num_processes
        self._client: Any = state.client
        self._rounds, self._votes = itertools.count(), deque[jax.Array]()
        self._leaving = threading.Lock()

    @cached_property
    def aside(self) -> Processes:
        return JaxProcesses("aside")

    def gather(self, value: T) -> list[T]:
        folder = f"mesh-dalle/{self._channel}/{next(self._rounds)}/"

        def exchange() -> dict[str, str]:
            self._client.key_value_set(f"{folder}{self.index}", json.dumps(value))
            self._client.wait_at_barrier(folder, _FOR_EVER_MS)
            return dict(self._client.key_value_dir_get(folder))

        with short_errors():
            values = _interruptibly(exchange)
        return [json.loads(values[f"{folder}{index}"]) for index in range(self.count)]

    @cached_property
    def _ballots(self) -> tuple[Callable[[jax.Array], jax.Array], list[jax.Array]]:
        """A program that counts, and this host's no and yes, with a place for each device."""
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "devices")
        each, whole = jax.NamedSharding(mesh, jax.P("devices")), jax.NamedSharding(mesh, jax.P())
        own = [np.full(jax.local_device_count(), flag, np.int32) for flag in (False, True)]
        ballots = [jax.make_array_from_process_local_data(each, x) for x in own]
        return jax.jit(jax.numpy.max, out_shardings=whole), ballots

    def any_lately(self, flag: bool) -> bool:
        """The vote queues behind the step, and is read with that step's metrics."""
        count, ballots = self._ballots
        self._votes.append(count(ballots[flag]))
        return len(self._votes) > STEPS_AHEAD and bool(self._votes.popleft())

    def _leave(self) -> None:
        """Waits for the first ending that any host reports, and ends this process with it."""
        try:
            index, message, status = json.loads(self._client.blocking_key_value_get(_ENDING, _FOR_EVER_MS))
        except jax.errors.JaxRuntimeError:
            index, message, status = 0, "error: it is out of reach, and the others cannot go on without it.", 1
        if status:
            self._leaving.acquire()
            console.say(message if index == self.index else f"Host {index}: {message}", always=True)
            with suppress(jax.errors.JaxRuntimeError):
                self._client.wait_at_barrier(_ENDING, 5000)
            time.sleep(self.is_first)  # the service goes with the first host, and the others would report that instead
            exits.at_once(status)  # JAX's own exit waits five minutes for hosts that are still in a step

    def _report(self, message: str, status: int) -> None:
        with suppress(jax.errors.JaxRuntimeError):  # another host's ending came first
            self._client.key_value_set(_ENDING, json.dumps([self.index, message, status]))

    def _fail(self, error: BaseException) -> NoReturn:
        self._report(*ending_of(error) or ("".join(traceback.format_exception(error)), 1))
        self._leave()
        exits.at_once(1)

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        watcher = threading.Thread(target=self._leave, daemon=True)
        watcher.start()
        if not self.is_first:
            console.say(f"This is host {self.index} of {self.count}. Host 0 shows the progress.")
            console.silence()
        try:
            yield
            self.wait()
        except BaseException as error:
            self._fail(error)
        self._report("", 0)
        watcher.join()


def _initialize(**options: Any) -> Processes:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    with short_errors():
        jax.distributed.initialize(
            initialization_timeout=JOIN_SECONDS, heartbeat_timeout_seconds=SILENT_SECONDS, **options
        )
    return JaxProcesses() if distributed.global_state.num_processes > 1 else ALONE


def join(rendezvous: Rendezvous) -> Processes:
    address, count, index = rendezvous
    console.say(f"Waiting up to {JOIN_SECONDS // 60} minutes for {count} hosts to meet at {address}.")
    library_logs.keep_off_standard_output()
    is_local = address.startswith(("localhost:", "127."))
    return _initialize(
        coordinator_address=address,
        num_processes=count,
        process_id=index,
        coordinator_bind_address=address if is_local else None,
        cluster_detection_method="deactivate",  # which would ask a metadata server
    )


def join_tpu_slice() -> Processes:
    """JAX finds a slice's hosts in the VM's metadata or, on GKE, in the environment."""
    listed = os.environ.get("TPU_WORKER_HOSTNAMES")
    has_started = jax.distributed.is_initialized() or xla_bridge.backends_are_initialized()  # as in a notebook
    if has_started or not importlib.util.find_spec("libtpu") or (listed and "," not in listed):
        return ALONE
    os.environ.setdefault("JAX_COORDINATOR_PORT", str(COORDINATOR_PORT))
    try:
        return _initialize()
    except (ValueError, OSError):  # it found no slice, as on Colab. If there is one, `devices.tpus` says what to add.
        return ALONE
