"""`--redisserver`: the learner's source of chunks, from actor hosts on any machines."""

import json
import signal
from multiprocessing.process import BaseProcess

from impala.agents.contracts import Orders
from impala.arrays import Arrays, Chunk, Layout
from impala.console import say, silenced
from impala.errors import InputError, RunError
from impala.machine import compute_settings
from impala.runtime import processes
from impala.runtime.actor_host import serve
from impala.runtime.job import Job
from impala.runtime.loans import Actors, Loans
from impala.transport.redis_hub import RedisHub
from impala.transport.redis_server import Server
from impala.transport.shared_file import SharedFile

_KILLS_IN_A_ROW = 20


class RedisActors(Actors):
    """`--actors N` adds a host on this machine, which is like any other."""

    def __init__(
        self, job: Job, layout: Layout, weights: Arrays, version: int, orders: Orders, run: str
    ) -> None:
        self._server = server = Server(str(job.settings.run.redisserver))
        server.require_reachable()
        self._job, self._run, self._loans = job, run, Loans(orders)
        self._packed_job = job.pack() if job.settings.run.actors else b""
        announced = {"settings": job.settings.shared_values(), "spaces": job.spec.to_dict()}
        self._hub = RedisHub(
            server, run, announced, layout, weights, self._loans.free, self._loans.remove
        )
        self._hub.version = version
        self._host: BaseProcess | None = None
        self._mailbox = SharedFile()
        self._introduced = self._finished = False
        self._kills = 0

    def publish(self, version: int) -> None:
        self._hub.version = version
        self._lend()

    def receive(self, timeout: float) -> Chunk | None:
        if not self._introduced:
            say(f"Add actors:  python main.py actor -r {self._server.name} --run {self._run}")
            self._introduced = True
        self._tend_own_host()
        self._lend()
        chunk = self._hub.get(timeout)
        self.restarts = self._hub.restarts
        return chunk

    def release(self, chunk: Chunk) -> None:
        self._kills = 0
        self._loans.free(chunk.actor)
        self._lend()

    def _lend(self) -> None:
        for actor, order in self._loans.take_due():
            self._hub.lend(actor, order)

    def _tend_own_host(self) -> None:
        if self._host is not None and not self._host.is_alive():
            status, self._host = processes.end(self._host), None
            if status == processes.MISSING_GUARD_STATUS:
                raise InputError(processes.MISSING_GUARD)
            if status == 0:
                raise RunError(json.loads(self._mailbox.read()))
            self._kills += 1
            if status > 0 or self._kills == _KILLS_IN_A_ROW:
                raise RunError(f"the host of this machine's actors ended with status {status}")
            say(f"Replacing the host of this machine's actors: {signal.strsignal(-status)}")
        if self._host is None and self._packed_job:
            self._mailbox.write(self._packed_job)
            self._host = processes.spawn(_own_host, self._mailbox, self._run, name="actor host")

    def seconds_waited(self) -> float:
        return self._hub.seconds_waited

    def figures(self) -> dict[str, float]:
        hub = self._hub
        return {
            "actors": len(self._loans.actors),
            "dropped_messages": hub.dropped,
            "bytes_in": hub.bytes_in,
            "bytes_out": hub.bytes_out,
        }

    def finish(self) -> None:
        self._finished = True

    def close(self) -> None:
        self._hub.close(self._finished)
        if self._host is not None:
            processes.end(self._host, 3 if self._finished and self._loans.actors else 0)
        self._mailbox.close()


def _own_host(mailbox: SharedFile, run: str) -> None:
    """Ends with status 0 and its reason in the mailbox."""
    job, reason = Job.unpack(mailbox.read()), "the host of this machine's actors was told to end"
    settings = job.settings.run
    try:
        with compute_settings(1), silenced(settings.silent):
            serve(Server(str(settings.redisserver)), run, lambda announced: job)
    except (InputError, RunError) as error:
        reason = str(error)
    mailbox.write(json.dumps(reason).encode())
