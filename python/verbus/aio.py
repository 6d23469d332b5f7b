"""verbus for asyncio. Start with `Node`, on the thread that runs the loop.

The calls are those of `verbus`, and those that wait are coroutines. Limit a wait with `asyncio.timeout`. Cancelling
one loses no item, and a message is sent whole or not at all. No thread polls: the loop watches a descriptor.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from . import _native
from ._errors import BackPressuredError, Error, InUseError, NeverSentError, TimedOutError
from ._native import Event, Exposure, Future, Loan, Message, Position, Region, Request, Stats, Totals
from ._watcher import Watcher

if TYPE_CHECKING:
    from ._native import _Accept, _Bytes, _Handle, _Item, _Memory, _Start, _Transfer

__all__ = [
    "Archive",
    "Client",
    "Confirmations",
    "Messages",
    "Node",
    "Publisher",
    "Remote",
    "Server",
    "Subscriber",
    "WaitSet",
]

# A task that never has to wait lets the others run after this many calls.
_CALLS_PER_YIELD = 64

# An archive has no descriptor, so a wait for its end asks this often.
_ARCHIVE_POLL_SECONDS = 0.05

_T = TypeVar("_T")
_H = TypeVar("_H", bound="_Handle")
_C = TypeVar("_C", _native.Subscriber, _native.Server, _native.Client, _native.Confirmations)
_R = TypeVar("_R", _native.Subscriber, _native.Server, _native.Client)


class _Wrapper(Generic[_H]):
    def __init__(self, node: _native.Node, handle: _H) -> None:
        self._node = node
        self._handle: _H = handle
        self._calls = 0

    def _must_yield(self) -> bool:
        self._calls += 1
        return self._calls % _CALLS_PER_YIELD == 0

    async def _retry(self, attempt: Callable[..., _T], *arguments: object) -> _T:
        """Repeats a call that has a timeout of 0, each time that the handle is ready."""
        if self._must_yield():
            await asyncio.sleep(0)
        while True:
            try:
                return attempt(*arguments)
            except TimedOutError:
                pass
            await Watcher.of(self._node).ready(self._handle)

    async def _until(self, attempt: Callable[[], _T]) -> _T:
        """The same for a call that takes nothing away, and that no handle's readiness stands for."""

        def is_over() -> bool:
            try:
                attempt()
            except Error as error:
                return not isinstance(error, TimedOutError)
            return True

        while True:
            with contextlib.suppress(TimedOutError):
                return attempt()
            await Watcher.of(self._node).until(is_over)


class _Closing(_Wrapper[_C]):
    def close(self) -> None:
        """Closes it. The tasks that wait for it get ClosedError."""
        self._handle.close()
        Watcher.note_change()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *cause: object) -> None:
        self._handle.__exit__(*cause)
        Watcher.note_change()


class _Receiving(_Closing[_R]):
    def post(self, memory: _Memory, header_size: int = 0) -> None:
        """Posts a region or a span to receive into, as `verbus.Subscriber.post` does."""
        self._handle.post(memory, header_size)
        Watcher.note_change()

    def cancel_posts(self) -> None:
        """Takes back all that is posted."""
        self._handle.cancel_posts()
        Watcher.note_change()


class Publisher(_Wrapper[_native.Publisher]):
    """Sends the messages of one topic. Sends that wait for room go in the order in which they began."""

    def __init__(self, node: _native.Node, handle: _native.Publisher, queue: asyncio.Lock) -> None:
        super().__init__(node, handle)
        self._queue = queue

    async def send(self, data: _Bytes) -> None:
        """Sends a copy of any contiguous buffer, once there is room."""
        async with self._queue:
            await self._retry(self._handle.send, data, 0)

    async def send_from(self, memory: _Memory, header: _Bytes | None = None) -> None:
        """Sends a header and then a region or a span, once there is room. See `Node.wait_until_free`."""
        async with self._queue:
            await self._retry(self._handle.send_from, memory, header, 0)

    async def loan(self, size: int) -> Loan[None]:
        """Lends the space for a message. End the loan before the next `await`: other sends raise meanwhile."""
        async with self._queue:
            return await self._retry(self._handle.loan, size, 0)

    async def send_rows(self, array: _Bytes, *, size: int | None = None, start: int = 0) -> None:
        """Sends each row as a message. If it is cancelled, `next_position` shows how far it came."""

        def attempt() -> None:
            nonlocal start
            try:
                self._handle.send_rows(array, 0, size=size, start=start)
            except BackPressuredError as error:
                start = error.rows_sent
                raise

        async with self._queue:
            await self._retry(attempt)

    async def send_gap(self, count: int) -> None:
        """Tells subscribers that `count` messages were lost before they reached this publisher."""
        async with self._queue:
            await self._retry(self._handle.send_gap, count, 0)

    async def wait_for_subscribers(self, count: int = 1) -> None:
        """Waits until the next message will reach `count` subscribers."""
        await self._until(lambda: self._handle.wait_for_subscribers(count, 0))

    @property
    def next_position(self) -> Position:
        return self._handle.next_position

    @property
    def subscribers(self) -> int:
        return self._handle.subscribers


class Subscriber(_Receiving[_native.Subscriber]):
    """Receives the messages that match its patterns. `async for` gives every item, for ever."""

    async def receive(self) -> _Item:
        """The next item."""
        return await self._retry(self._handle.receive, 0)

    async def receive_batch(self, limit: int = 64) -> list[_Item]:
        """Waits for an item, and returns up to `limit`."""

        def attempt() -> list[_Item]:
            if items := self._handle.receive_batch(limit, 0):
                return items
            raise TimedOutError

        return await self._retry(attempt)

    async def receive_into(
        self,
        array: _Bytes,
        *,
        size: int | None = None,
        positions: _Bytes | None = None,
        topics: _Bytes | None = None,
        sent_at_ns: _Bytes | None = None,
    ) -> int:
        """Waits for a message, copies those that have arrived into the rows of `array`, and returns how many."""
        return await self._retry(
            lambda: self._handle.receive_into(
                array, 0, size=size, positions=positions, topics=topics, sent_at_ns=sent_at_ns
            )
        )

    def messages(self) -> Messages:
        """For `async for`: the messages until every publisher is done. It raises if any are lost."""
        return Messages(self)

    def add(self, pattern: str) -> None:
        """Adds a pattern. Each stream then brings a Changed, also to a task that is waiting already."""
        self._handle.add(pattern)
        Watcher.note_change()

    def remove(self, pattern: str) -> None:
        """Removes a pattern, written as it was added. Changed follows."""
        self._handle.remove(pattern)
        Watcher.note_change()

    @property
    def is_done(self) -> bool:
        return self._handle.is_done

    @property
    def is_complete(self) -> bool:
        return self._handle.is_complete

    @property
    def is_caught_up(self) -> bool:
        return self._handle.is_caught_up

    def checkpoint(self) -> str:
        """The `start` with which a later subscriber goes on just after all that this one has returned or raised."""
        return self._handle.checkpoint()

    def __aiter__(self) -> Self:
        return self

    __anext__ = receive


class Messages:
    """What `Subscriber.messages` returns. It can go on after it has raised."""

    def __init__(self, subscriber: Subscriber) -> None:
        self._subscriber = subscriber
        self._messages = subscriber._handle.messages(0)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        message: Message | None = await self._subscriber._retry(next, self._messages, None)
        if message is None:
            raise StopAsyncIteration
        return message


class Server(_Receiving[_native.Server]):
    """Answers the requests for one service. `async for` gives them, for ever."""

    async def receive(self) -> Request:
        """The next request. Any task may answer it, at once or later."""
        return await self._retry(self._handle.receive, 0)

    def remote(self, request: Request) -> Remote:
        """The connection on which an unanswered request came, for get and put."""
        return Remote(self._node, request.remote())

    def __aiter__(self) -> Self:
        return self

    __anext__ = receive


class Client(_Receiving[_native.Client]):
    """Sends requests to one service, for any number of tasks at once. Nothing is ever sent twice."""

    def __init__(self, node: _native.Node, handle: _native.Client) -> None:
        super().__init__(node, handle)
        self._ends: dict[int, asyncio.Future[None]] = {}
        self._queue = asyncio.Lock()
        self._queued = 0

    async def call(self, data: _Bytes, timeout: float | None = 5.0, *, key: int | None = None) -> bytes:
        """Sends a request, and returns its reply. If it is cancelled, the server may still act."""
        if self._handle._has_posted:
            raise InUseError(
                "memory is posted, so a reply may be placed there; use request(), whose future has `placed`"
            )
        return (await self._request(data, None, timeout, key)).result()

    async def request(self, data: _Bytes, timeout: float | None = 5.0, *, key: int | None = None) -> Future:
        """The same, but it returns the Future once that has ended, for its `result()` and `placed`."""
        return await self._request(data, None, timeout, key)

    async def request_from(
        self, memory: _Memory, header: _Bytes | None = None, timeout: float | None = 5.0, *, key: int | None = None
    ) -> Future:
        """The same with a header and then a region or a span."""
        return await self._request(header, memory, timeout, key)

    def remote(self, *, key: int | None = None) -> Remote:
        """The connection that a request with `key` would take, for get and put. Await `wait_for_server` first."""
        return Remote(self._node, self._handle.remote(key=key))

    async def _request(
        self, data: _Bytes | None, memory: _Memory | None, timeout: float | None, key: int | None
    ) -> Future:
        if not self._ends:
            # It may have lost its server while it was idle.
            self._handle._collect()
        future = None if self._queued else self._handle._try_request(data, memory, timeout, key)
        if future is None:
            future = await self._request_with_room(data, memory, timeout, key)
        watcher = Watcher.of(self._node)
        ended = self._ends[future._id] = watcher.loop.create_future()
        watcher.watch(self._handle, self._collect_and_watch)
        try:
            await ended
        finally:
            self._ends.pop(future._id, None)
            future.cancel()
            if not self._ends or ended.cancelled():
                self._rewatch(watcher)
        return future

    async def wait_for_server(self) -> int:
        """Waits until every lane of the server is connected, and returns how many there are."""

        def attempt() -> int:
            try:
                return self._handle.wait_for_server(0)
            finally:
                self._collect()

        return await self._until(attempt)

    async def _request_with_room(
        self, data: _Bytes | None, memory: _Memory | None, timeout: float | None, key: int | None
    ) -> Future:
        """Calls queue here in order, so that a reply wakes one of them and not all."""
        watcher = Watcher.of(self._node)
        deadline = None if timeout is None else watcher.loop.time() + timeout
        self._queued += 1
        try:
            async with asyncio.timeout_at(deadline), self._queue:
                while (left := None if deadline is None else deadline - watcher.loop.time()) is None or left > 0:
                    if future := self._handle._try_request(data, memory, left, key):
                        return future
                    self._collect()
                    if future := self._handle._try_request(data, memory, left, key):
                        return future
                    await watcher.ready(self._handle)
        except TimeoutError:
            pass
        finally:
            self._queued -= 1
        raise NeverSentError(f"request never sent: no room in {timeout}s: the server is behind")

    def _collect(self) -> None:
        try:
            ids = self._handle._collect()
        except Error:
            # It is closed, which has ended them all.
            ids = list(self._ends)
        for ended in (self._ends.pop(each, None) for each in ids):
            if ended is not None and not ended.done():
                ended.set_result(None)

    def _collect_and_watch(self) -> None:
        self._collect()
        if self._ends:
            self._rewatch(Watcher.of(self._node))

    def _rewatch(self, watcher: Watcher) -> None:
        (watcher.watch if self._ends else watcher.unwatch)(self._handle, self._collect_and_watch)


class Remote(_Wrapper[_native.Remote]):
    """Get and put on one connection, for any number of tasks. A cancelled transfer goes on until its region is free."""

    # The loop keeps only weak references to its tasks.
    _abandoned: set[asyncio.Task[None]] = set()

    def expose(self, memory: _Memory, access: Literal["r", "w", "rw"] = "r") -> Exposure:
        """Lets the peer get, put or both. Keep the result: the token is revoked when that is collected."""
        return self._handle.expose(memory, access)

    async def get(self, token: _Bytes, memory: _Memory, offset: int = 0) -> None:
        """Fills a region or a span from `offset` bytes into what `token` names."""
        await self.batch(gets=[(token, memory, offset)])

    async def put(self, token: _Bytes, memory: _Memory, offset: int = 0) -> None:
        """The same from a region or a span to the peer's memory."""
        await self.batch(puts=[(token, memory, offset)])

    async def batch(self, *, gets: Sequence[_Transfer] = (), puts: Sequence[_Transfer] = ()) -> None:
        """Does several at once, each given as `(token, memory, offset)`, and raises the first error."""
        started = self._handle.start(gets=gets, puts=puts)
        try:
            await self._retry(self._handle.wait_for, started, 0)
        except asyncio.CancelledError:
            # A completion that nobody takes would keep the connection ready for ever.
            task = asyncio.create_task(self._discard(started))
            self._abandoned.add(task)
            task.add_done_callback(self._abandoned.discard)
            raise

    async def _discard(self, started: int) -> None:
        with contextlib.suppress(Error):
            await self._retry(self._handle.wait_for, started, 0)

    @property
    def is_connected(self) -> bool:
        return self._handle.is_connected


class WaitSet(_Wrapper[_native.WaitSet]):
    """Lets one task wait for any number of subscribers and servers, at a cost that follows the ready ones."""

    def __init__(self, node: _native.Node) -> None:
        super().__init__(node, node.wait_set())
        self._members: dict[_Handle, Subscriber | Server] = {}

    def add(self, member: Subscriber | Server) -> None:
        self._handle.add(member._handle)
        self._members[member._handle] = member
        Watcher.note_change()

    def remove(self, member: Subscriber | Server) -> bool:
        self._members.pop(member._handle, None)
        return self._handle.remove(member._handle)

    async def wait(self) -> list[Any]:
        """Waits until some are ready, and returns them."""

        def attempt() -> list[Any]:
            if ready := self._handle.wait(0):
                return [self._members[handle] for handle in ready]
            raise TimedOutError

        return await self._retry(attempt)

    def __len__(self) -> int:
        return len(self._handle)


class Confirmations(_Closing[_native.Confirmations]):
    """Tells a publisher which of its messages are on disk, as `verbus.Confirmations` does, for any number of tasks."""

    def __init__(self, archives: str | Iterable[str], copies: int) -> None:
        addresses = [archives] if isinstance(archives, str) else list(archives)
        handle = _native.Confirmations(addresses, copies)
        # This node never dials. It only lends the thread's descriptor.
        super().__init__(_native.Node(addresses[0]), handle)

    def track(self, first: Position) -> None:
        self._handle.track(first)
        Watcher.note_change()

    def expect(self, position: Position, data: _Bytes) -> None:
        self._handle.expect(position, data)
        Watcher.note_change()

    def untrack(self, stream: int) -> None:
        self._handle.untrack(stream)
        Watcher.note_change()

    def poll(self) -> int:
        Watcher.note_change()
        return self._handle.poll()

    def confirmed(self, stream: int) -> range | None:
        return self._handle.confirmed(stream)

    async def wait_until(self, next: Position) -> None:
        """Waits until every tracked message before `next` is on disk. Raises as `poll` does."""

        def has_moved() -> bool:
            try:
                return self.confirmed(next.stream) != seen
            except Error:
                return True

        if self._must_yield():
            await asyncio.sleep(0)
        while True:
            # This may take the answer that another task waits for, and the other way round.
            Watcher.note_change()
            with contextlib.suppress(TimedOutError):
                return self._handle.wait_until(next, 0)
            seen = self.confirmed(next.stream)
            await Watcher.of(self._node).ready(self._handle, has_moved)


class Archive:
    """Stores every stream on an address, as `verbus.Archive` does. Starting and closing it hold up the loop."""

    def __init__(self, address: str, folder: str | PathLike[str], **settings: Any) -> None:
        self._handle = _native.Archive(address, folder, **settings)

    @property
    def address(self) -> str:
        return self._handle.address

    @property
    def served_address(self) -> str | None:
        return self._handle.served_address

    @property
    def totals(self) -> Totals:
        return self._handle.totals

    async def wait(self) -> None:
        """Waits until `until_end` is met and all is on disk. Raises the archive's failure."""
        while not self._handle.wait(0):
            await asyncio.sleep(_ARCHIVE_POLL_SECONDS)

    def close(self) -> None:
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *cause: object) -> None:
        self._handle.__exit__(*cause)


class Node(_Wrapper[_native.Node]):
    """Makes the publishers, subscribers, servers and clients of one address, as `verbus.Node` does.

    Only `close`, or leaving `async with` without a failure, ends its stream. Anything else interrupts it.
    """

    def __init__(self, address: str, *, private_data: _Bytes | None = None, accept: _Accept | None = None) -> None:
        node = _native.Node(address, private_data=private_data, accept=accept)
        super().__init__(node, node)
        # Its publishers share a stream, which knows of one refused send at a time.
        self._sends = asyncio.Lock()

    @property
    def address(self) -> str:
        return self._node.address

    @property
    def advertised_address(self) -> str:
        return self._node.advertised_address

    def set_first(self, number: int) -> None:
        self._node.set_first(number)

    def publisher(self, topic: str) -> Publisher:
        return Publisher(self._node, self._node.publisher(topic), self._sends)

    def subscriber(
        self,
        *patterns: str,
        archives: str | Iterable[str] | None = None,
        start: _Start | None = None,
        archive_timeout: float | None = None,
        optional: bool = False,
    ) -> Subscriber:
        handle = self._node.subscriber(
            *patterns, archives=archives, start=start, archive_timeout=archive_timeout, optional=optional
        )
        return Subscriber(self._node, handle)

    def server(self, service: str) -> Server:
        return Server(self._node, self._node.server(service))

    def client(self, service: str) -> Client:
        return Client(self._node, self._node.client(service))

    def wait_set(self) -> WaitSet:
        return WaitSet(self._node)

    async def wait_until_free(self, region: Region) -> None:
        """Waits until no send, receive, transfer or exposure of any node is using `region`."""
        while not region.is_free:
            await Watcher.of(self._node).ready(region)

    def stats(self) -> list[Stats]:
        return self._node.stats()

    def events(self) -> list[Event]:
        """The events since the last call. It works after a close."""
        return self._node.events()

    async def wait_for_events(self) -> list[Event]:
        """The same, once there is one."""
        while not (events := self._node.events()):
            # A closed node has no more, and this raises.
            _ = self._node.address
            await Watcher.of(self._node).ready(self._node)
        return events

    async def flush(self) -> None:
        """Waits until all that the publishers accepted has reached every subscriber's host."""
        await self._until(lambda: self._node.flush(0))

    async def close(self, timeout: float | None = 5.0) -> None:
        """Flushes for up to `timeout` seconds, then ends the stream and closes all that the node made.

        That last step holds up the loop: for `?linger=` at most, if a subscriber has stopped reading.
        """
        await self._end(self._node.close, timeout)

    async def abort(self, timeout: float | None = 5.0) -> None:
        """The same for a stream that is incomplete: subscribers get Interrupted."""
        await self._end(self._node.abort, timeout)

    async def _end(self, end: Callable[[], None], timeout: float | None = 5.0) -> None:
        try:
            # What is wrong, `end` says better.
            with contextlib.suppress(TimeoutError, Error):
                async with asyncio.timeout(timeout):
                    await self.flush()
        except BaseException:
            end = self._node.abort
            raise
        finally:
            Watcher.note_change()
            end()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *cause: object) -> None:
        await self._end(lambda: self._node.__exit__(*cause))
