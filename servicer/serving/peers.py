"""The other ingresses of a fleet, and the questions that one ingress asks of them.

A request's state stays with the ingress that took it. An ingress that lacks it asks the others.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, cast

from servicer.auth import Identity
from servicer.metrics.activity import Activity
from servicer.metrics.records import Record
from servicer.metrics.request_lists import RequestQuery
from servicer.serving.admission import QueueEntry

Answer = TypeVar("Answer")
Asked = TypeVar("Asked", bound="Question[Any]")


class Question(Generic[Answer]):
    """A question for another ingress. Its answer is None if that has nothing to say."""


@dataclass(frozen=True)
class AbortRequest(Question[bool]):
    """Ends a request, if the caller may."""

    request_id: str
    caller: Identity


@dataclass(frozen=True)
class FindRecord(Question[Record]):
    """Asks for the record of a request that the reader may see."""

    request_id: str
    reader: Identity


@dataclass(frozen=True)
class ListRecords(Question[list[Record]]):
    """Asks for the records that match a query, and that the reader may see."""

    reader: Identity
    query: RequestQuery


@dataclass(frozen=True)
class ReadActivity(Question[Activity]):
    """Asks for the totals of the status report."""

    reader: Identity


@dataclass(frozen=True)
class ReadQueues(Question[Mapping[str, Sequence[QueueEntry]]]):
    """Asks for each model's open sequences, with one entry for each tenant and priority."""


class PeerLink(Protocol):
    """The connection to one other ingress."""

    @property
    def name(self) -> str:
        """What tells it from the other links, also when it is made anew."""

    @property
    def queues(self) -> Mapping[str, Sequence[QueueEntry]]:
        """Its latest answer to ReadQueues. Empty while it is unreachable."""

    async def ask(self, question: Question[Answer]) -> Answer | None:
        """Its answer. None too if it is unreachable, which takes a bounded time."""


class Peers:
    """Asks the other ingresses, and answers them. A server that is alone has no links."""

    def __init__(self) -> None:
        self.links: Sequence[PeerLink] = ()
        self._answerers: dict[type, Callable[[Any], object]] = {}

    def answer_with(self, kind: type[Asked], answerer: Callable[[Asked], object]) -> None:
        self._answerers[kind] = answerer

    def answer(self, question: Question[Answer]) -> Answer | None:
        """This ingress's own answer."""
        return cast("Answer | None", self._answerers[type(question)](question))

    async def ask(self, question: Question[Answer]) -> list[Answer]:
        """The answers of the others that have one."""
        answers = await asyncio.gather(*(link.ask(question) for link in self.links))
        return [answer for answer in answers if answer is not None]

    async def find(self, question: Question[Answer]) -> Answer | None:
        """This ingress's own answer, or else another's."""
        if (own := self.answer(question)) is not None:
            return own
        return next(iter(await self.ask(question)), None)

    async def gather(self, question: Question[Answer]) -> list[Answer]:
        """This ingress's own answer, and then the others'."""
        own = self.answer(question)
        return [*([] if own is None else [own]), *await self.ask(question)]

    def queued(self, model: str) -> list[QueueEntry]:
        return [entry for link in self.links for entry in link.queues.get(model, ())]

    def requests_of(self, tenant: str) -> int:
        """How many requests the tenant has at the other ingresses, for all models."""
        entries = (entry for link in self.links for own in link.queues.values() for entry in own)
        return sum(entry.requests for entry in entries if entry.tenant == tenant)
