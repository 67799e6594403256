"""`--ray_address`: the learner's source of chunks, from actors that Ray places and restarts."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

from impala.agents.contracts import Orders
from impala.arrays import Arrays, Chunk, Layout, layout_of
from impala.console import say
from impala.errors import NonFiniteError, RunError, one_line
from impala.runtime import ray_cluster
from impala.runtime.job import Job
from impala.runtime.loans import Actors, Loans
from impala.runtime.ray_player import RayPlayer
from impala.runtime.supervision import Health
from impala.seeding import Stream, derive_seed
from impala.transport.wire import Codec, Malformed

_CHECK_SECONDS = 0.5
_LONGEST_TICK = 1.0
_PLACEMENT_SECONDS = 60.0


@dataclass
class _Seat:
    player: Any
    health: Health
    seed: int | None = None  # None until Ray has a process for it
    chunk: Any = None  # Ray's promise of the chunk that it is playing
    pulse: Any = None  # and of its count of heartbeats
    heartbeats: int = 0
    unplaced: float = 0.0


class RayActors(Actors):
    def __init__(
        self, job: Job, layout: Layout, weights: Arrays, step: int, version: int, orders: Orders
    ) -> None:
        run = self._run = job.settings.run
        self._weights, self._version, self._first_step = weights, version, step
        self._loans, self._packed_job = Loans(orders), job.pack()
        self._closing = contextlib.ExitStack()
        self._ray = self._closing.enter_context(
            ray_cluster.connect(str(run.ray_address), run.actors)
        )
        self._chunks, self._weights_codec = Codec(layout, True), Codec(layout_of(weights), False)
        self._stored: Any = None  # these weights in Ray's object store, once an order needs them
        self._seats: list[_Seat] = []
        self._checked, self._waited = time.monotonic(), 0.0
        self._returned: dict[int, float] = {}
        self.restarts = 0

    def _place(self) -> None:
        gpus = 0 if self._run.actor_device == "cpu" else 0.1
        remote = self._ray.remote(
            num_cpus=1, num_gpus=gpus, max_restarts=-1, max_concurrency=2,
            scheduling_strategy="SPREAD",
        )(RayPlayer)  # fmt: skip
        self._seats = [
            _Seat(remote.remote(self._packed_job), Health(f"actor {i}", self._run.actor_timeout))
            for i in range(self._run.actors)
        ]

    def publish(self, version: int) -> None:
        self._version, self._stored = version, None
        self._lend()

    def receive(self, timeout: float) -> Chunk | None:
        if not self._seats:
            self._place()
        self._supervise()
        self._lend()
        # The longest unserved first: Ray returns the first that is ready.
        order = sorted(range(len(self._seats)), key=lambda i: self._returned.get(i, 0))
        owed = {self._seats[i].chunk: i for i in order if self._seats[i].chunk is not None}
        if not owed:
            time.sleep(timeout)
            return None
        ready, _ = self._ray.wait(list(owed), timeout=timeout)
        return self._collect(owed[ready[0]]) if ready else None

    def _collect(self, index: int) -> Chunk | None:
        seat = self._seats[index]
        try:
            answer = self._ray.get(seat.chunk)
            if isinstance(answer, bytes):
                header = self._chunks.decode(answer, version=int, waited=float)
                seat.chunk, self._returned[index] = None, time.monotonic()
                self._waited += header["waited"]
                return Chunk(self._chunks.arrays, index, header["version"])
        except (self._ray.exceptions.RayError, Malformed) as error:
            self._lose(index, seat.health.killed(f"was lost ({one_line(error)})"))
            return None
        if answer["fatal"]:
            raise NonFiniteError(f"actor {index}: {answer['error']}")
        self._lose(index, seat.health.died(1, answer["error"]))
        return None

    def release(self, chunk: Chunk) -> None:
        self._seats[chunk.actor].health.delivered()
        self._loans.free(chunk.actor)
        self._lend()

    def _lend(self) -> None:
        for index, order in self._loans.take_due():
            if self._stored is None:
                header = {"version": self._version}
                self._stored = self._ray.put(self._weights_codec.encode(header, self._weights))
            seat = self._seats[index]
            seat.chunk = seat.player.play.remote(seat.seed, dict(order), self._stored)

    def _lose(self, index: int, reason: str) -> None:
        say(f"Replacing actor {index}, which {reason}")
        seat = self._seats[index]
        seat.seed = seat.chunk = seat.pulse = None
        self._loans.remove(index)
        self.restarts += 1

    def _supervise(self) -> None:
        elapsed = time.monotonic() - self._checked
        if elapsed < _CHECK_SECONDS:
            return
        self._checked, tick = self._checked + elapsed, min(elapsed, _LONGEST_TICK)
        for index, seat in enumerate(self._seats):
            answered = self._feel_pulse(seat)
            if seat.seed is not None:
                if reason := seat.health.observe(tick, seat.heartbeats, seat.chunk is None, False):
                    self._ray.kill(seat.player, no_restart=False)
                    self._lose(index, reason)
            elif answered:
                path = (Stream.ACTOR, index, self._first_step, 0, self.restarts)
                seat.seed, seat.unplaced = derive_seed(self._run.seed, *path), 0.0
                seat.health.begin(seat.heartbeats)
                self._loans.free(index)
            else:
                before, seat.unplaced = seat.unplaced, seat.unplaced + tick
                if before <= _PLACEMENT_SECONDS < seat.unplaced:
                    say(f"Actor {index} is still waiting for Ray to start it. It needs a free CPU.")

    def _feel_pulse(self, seat: _Seat) -> bool:
        """Whether the actor has answered since the last call."""
        answered = False
        if seat.pulse is not None:
            if not self._ray.wait([seat.pulse], timeout=0)[0]:
                return False
            try:
                seat.heartbeats, answered = self._ray.get(seat.pulse), True
            except self._ray.exceptions.RayError as error:
                errors = self._ray.exceptions
                hopeless = (errors.RuntimeEnvSetupError, errors.ActorUnschedulableError)
                if isinstance(error, hopeless) or getattr(error, "actor_init_failed", False):
                    raise RunError(f"Ray cannot start an actor: {str(error)[-1500:]}") from None
        seat.pulse = seat.player.heartbeats.remote()
        return answered

    def seconds_waited(self) -> float:
        return self._waited / self._run.actors

    def figures(self) -> dict[str, float]:
        return {"actors": len(self._loans.actors)}

    def close(self) -> None:
        with self._closing:
            for seat in self._seats:
                self._ray.kill(seat.player)
