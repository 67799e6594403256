"""Which actors may play: each holds at most one order, and owes one chunk for it."""

from collections.abc import Iterable
from typing import Any, Protocol

from impala.agents.contracts import Orders, Seat
from impala.arrays import Chunk, Order


class Actors(Protocol):
    """The transport contract: where chunks come from and weights go.

    An actor plays one chunk for each order, with weights no older than the order, and gets its
    next order only after `release`. An order that will never be answered is withdrawn.
    """

    restarts: int

    def receive(self, timeout: float) -> Chunk | None: ...
    def release(self, chunk: Chunk) -> None: ...
    def publish(self, version: int) -> None: ...
    def seconds_waited(self) -> float: ...
    def close(self) -> None: ...

    def figures(self) -> dict[str, float]:
        """For the progress rows."""
        return {}

    def finish(self) -> None:
        """The run has reached its goal, as opposed to being cut off."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What the actors need to play their next chunks again. Only where they take turns."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


class NoOrders(Orders):
    pass


class Loans:
    def __init__(self, orders: Orders | None, actors: Iterable[int] = ()) -> None:
        self._orders = orders or NoOrders()
        self.actors = list(actors)  # in the order of their ranks
        self.idle: list[int] = []

    def free(self, actor: int) -> None:
        """An actor has started, or has had its chunk taken."""
        if actor not in self.actors:
            self.actors.append(actor)
        if actor not in self.idle:
            self.idle.append(actor)

    def recall(self, actor: int) -> None:
        """An actor is lost. It keeps its rank for a replacement."""
        if actor in self.idle:
            self.idle.remove(actor)
        self._orders.withdraw(actor)

    def remove(self, actor: int) -> None:
        self.recall(actor)
        if actor in self.actors:
            self.actors.remove(actor)

    def take_due(self) -> list[tuple[int, Order]]:
        """The orders to send now."""
        due = []
        for actor in list(self.idle):
            order = self._orders.order(Seat(actor, self.actors.index(actor), len(self.actors)))
            if order is not None:
                self.idle.remove(actor)
                due.append((actor, order))
        return due
