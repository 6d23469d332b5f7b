"""Archives in this process, subscribers that read them, and confirmations."""

import asyncio
import contextlib
import itertools
import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
import verbus
from verbus import aio

TIMEOUT = 30
ADDRESS = "shm://durable?grace=0"


@pytest.fixture
def archive(tmp_path):
    with verbus.Archive(ADDRESS, tmp_path / "archive", serve="tcp://127.0.0.1:0") as archive:
        yield archive


class Source:
    """A publisher whose messages hold their own numbers, with the story that a subscriber must tell of it."""

    def __init__(self, archive):
        self.node = verbus.Node(ADDRESS)
        self.publisher = self.node.publisher("a")
        self.publisher.wait_for_subscribers(1, TIMEOUT)
        self.stream, self.story = self.publisher.next_position.stream, []
        self.confirmations = verbus.Confirmations(archive.served_address, 1)
        self.confirmations.track(self.publisher.next_position)

    def send(self, count, size=8):
        for _ in range(count):
            self.story.append(self.publisher.next_position.sequence)
            self.publisher.send(self.story[-1].to_bytes(size, "little"))

    def lose(self, count):
        self.story.append(("gap", self.publisher.next_position.sequence, count))
        self.publisher.send_gap(count)

    def store(self):
        self.confirmations.wait_until(self.publisher.next_position, TIMEOUT)


def subscriber(archive, start, node=verbus.Node):
    return node(ADDRESS).subscriber("a", archives=archive.served_address, start=start)


def told(item):
    match item:
        case verbus.Message():
            return int.from_bytes(item.data, "little")
        case verbus.Gap():
            return "gap", item.first, item.count
    return type(item).__name__


def history(feed):
    return list(itertools.takewhile(lambda it: it != "CaughtUp", (told(feed.receive(TIMEOUT)) for _ in range(99))))


def test_each_kind_of_start_is_followed_by_the_marker_and_live_messages(archive):
    source = Source(archive)
    source.send(2)
    source.store()
    between = datetime.now(UTC)
    source.send(2)
    source.store()
    starts = [
        ("start", [0, 1, 2, 3]),
        ("last", [3]),
        (verbus.Position(source.stream, 1), [1, 2, 3]),
        (str(verbus.Position(source.stream, 3)), [3]),
        (between, [2, 3]),
        (between.astimezone(timezone(timedelta(hours=-5))), [2, 3]),
    ]
    feeds = [subscriber(archive, start) for start, _ in starts]
    assert not any(feed.is_caught_up for feed in feeds)
    assert [history(feed) for feed in feeds] == [story for _, story in starts]
    source.send(1)
    assert [told(feed.receive(TIMEOUT)) for feed in feeds] == [4] * len(feeds)


async def awaited(value):
    return await value if asyncio.iscoroutine(value) else value


async def take(feed, way, count):
    """One call, of either package. Returns each item's stream and story."""
    limit = {} if isinstance(feed, aio.Subscriber) else {"timeout": TIMEOUT}
    rows, places = np.empty(count, "u8"), np.empty((count, 2), "u8")
    try:
        if way == "receive_into":
            count = await awaited(feed.receive_into(rows, positions=places, **limit))
            return list(zip(places[:count, 0].tolist(), rows[:count].tolist(), strict=True))
        if way == "receive_batch":
            items = await awaited(feed.receive_batch(count, **limit))
        elif way == "messages":
            items = [next(feed.messages(TIMEOUT)) if limit else await anext(feed.messages())]
        else:
            items = [await awaited(feed.receive(**limit))]
    except verbus.MessagesLostError as error:
        items = [error.gap]
    except verbus.WrongSizeError:
        items = []
    return [(it.stream, told(it)) for it in items if not isinstance(it, verbus.CaughtUp)]


@pytest.mark.parametrize("node", [verbus.Node, aio.Node])
def test_a_checkpoint_follows_just_what_was_received_in_whichever_way(archive, node):
    chance, sources = random.Random(1), [Source(archive), Source(archive)]
    stories, start, ways = defaultdict(list), "start", ["receive", "receive_batch", "messages", *["receive_into"] * 3]

    def unread():
        return sum(len(source.story) - len(stories[source.stream]) for source in sources)

    def publish():
        for source in chance.choices(sources, k=3):
            source.send(chance.randint(1, 4))
            if chance.random() < 0.3:
                source.lose(chance.randint(1, 3))
            # receive_into holds a longer message back.
            source.send(1, size=chance.choice([8, 9]))

    async def read(feed, calls):
        async with asyncio.timeout(TIMEOUT):
            for _ in itertools.takewhile(lambda _: unread() > 0, calls):
                for stream, entry in await take(feed, chance.choice(ways), chance.randint(1, 12)):
                    stories[stream].append(entry)

    for run in range(40):
        with subscriber(archive, start, node) as feed:
            if chance.random() < 0.3:
                # What it reads next is live.
                asyncio.run(read(feed, itertools.count()))
            if unread() < 20:
                publish()
            asyncio.run(read(feed, itertools.count() if run == 39 else range(chance.randint(0, 6))))
            start = feed.checkpoint()
        for source in sources:
            assert stories[source.stream] == source.story[: len(stories[source.stream])]
    assert unread() == 0


@pytest.mark.parametrize(("stop", "item"), [("close", "End"), ("abort", "Interrupted")])
def test_an_ending_that_was_held_back_comes_after_the_checkpoint(tmp_path, stop, item):
    outcome = pytest.raises(verbus.PeerLostError) if stop == "abort" else contextlib.nullcontext()
    with outcome, verbus.Archive(ADDRESS, tmp_path, until_end=True, compression="lz4") as archive:
        node = verbus.Node(ADDRESS)
        source = node.publisher("a")
        source.wait_for_subscribers(1, TIMEOUT)
        source.send_rows(np.arange(3))
        assert not archive.wait(0)
        getattr(node, stop)()
        assert archive.wait(TIMEOUT)
        assert (archive.totals.messages, archive.totals.bytes, archive.totals.lost) == (3, 24, 0)
    with verbus.Archive(ADDRESS, tmp_path, serve="shm://history") as archive:
        feed = subscriber(archive, "start")
        assert feed.receive_into(np.empty(9, "u8"), TIMEOUT) == 3
        assert history(subscriber(archive, feed.checkpoint())) == [item]
        assert told(feed.receive(TIMEOUT)) == item
        assert history(subscriber(archive, feed.checkpoint())) == []


def test_reading_to_the_end_stops_although_the_end_came_before_the_start(tmp_path):
    with verbus.Archive(ADDRESS, tmp_path, serve="shm://history", until_end=True) as archive:
        source = Source(archive)
        source.send(3)
        source.node.close()
        assert archive.wait(TIMEOUT)
        feed = subscriber(archive, "start")
        assert [told(it) for it in feed.messages(TIMEOUT)] == [0, 1, 2]
        assert list(subscriber(archive, feed.checkpoint()).messages(TIMEOUT)) == []
        assert subscriber(archive, feed.checkpoint()).receive_into(np.empty(9, "u8"), TIMEOUT) == 0
        assert [told(it) for it in subscriber(archive, "last").messages(TIMEOUT)] == [2]


def test_an_optional_archive_that_is_down_holds_nothing_up():
    with verbus.Node(ADDRESS) as node:
        source = node.publisher("a")
        feed = node.subscriber("a", archives=["shm://nobody"], start="start", optional=True, archive_timeout=0.01)
        source.wait_for_subscribers(1, TIMEOUT)
        source.send(b"live")
        assert next(feed.messages(TIMEOUT)).data == b"live"


def test_confirmations_report_a_gap_once_and_go_on(archive):
    source = Source(archive)
    source.send(3)
    source.store()
    assert source.confirmations.confirmed(source.stream) == range(3)
    with pytest.raises(verbus.TimedOutError, match="yet to store message 3"):
        source.confirmations.wait_until(verbus.Position(source.stream, 4), 0.01)
    source.lose(2)
    source.send(1)
    with pytest.raises(verbus.LostError, match="3 to 4"):
        source.store()
    source.store()
    assert source.confirmations.confirmed(source.stream) == range(5, 6)
    source.confirmations.untrack(source.stream)
    assert (source.confirmations.poll(), source.confirmations.confirmed(source.stream)) == (0, None)


def test_a_mirror_is_confirmed_only_for_the_bytes_that_are_stored(archive):
    with verbus.Node(ADDRESS + "&mirror=day") as node:
        orders = node.publisher("a")
        orders.wait_for_subscribers(1, TIMEOUT)
        same, other = (verbus.Confirmations(archive.served_address, 1) for _ in range(2))
        same.expect(orders.next_position, b"buy")
        other.expect(orders.next_position, b"sell")
        orders.send(b"buy")
        same.wait_until(orders.next_position, TIMEOUT)
        with pytest.raises(verbus.Error) as refusal:
            other.wait_until(orders.next_position, TIMEOUT)
        assert not isinstance(refusal.value, verbus.TimedOutError)


def test_many_tasks_wait_for_their_own_confirmations(tmp_path):
    async def place(orders, confirmations):
        for _ in range(5):
            await orders.send(b"buy")
            position = orders.next_position
            await confirmations.wait_until(position)
            assert position.sequence - 1 in confirmations.confirmed(position.stream)

    async def main():
        with aio.Archive(ADDRESS, tmp_path, serve="shm://history", until_end=True) as archive:
            async with asyncio.timeout(TIMEOUT):
                async with aio.Node(ADDRESS) as node:
                    orders = node.publisher("a")
                    await orders.wait_for_subscribers()
                    with aio.Confirmations(archive.served_address, 1) as confirmations:
                        confirmations.track(first := orders.next_position)
                        await asyncio.gather(*(place(orders, confirmations) for _ in range(10)))
                        never = asyncio.create_task(confirmations.wait_until(verbus.Position(first.stream, 99)))
                        await asyncio.sleep(0)
                    with pytest.raises(verbus.ClosedError):
                        await never
                await archive.wait()
            assert archive.totals.messages == 50

    asyncio.run(main())


def test_bad_arguments_name_the_fix(archive, tmp_path):
    node, served = verbus.Node(ADDRESS), archive.served_address
    for call, error, words in [
        (lambda: node.subscriber("a", archives=served), TypeError, "give `start`"),
        (lambda: node.subscriber("a", archives=served, start=b"start"), TypeError, "as a str"),
        (lambda: node.subscriber("a", start="start"), TypeError, "need `archives`"),
        (lambda: node.subscriber("a", archives=[], start="start"), verbus.InvalidError, "no archive"),
        (lambda: node.subscriber("a", archives=served, start=datetime(2020, 1, 1)), verbus.InvalidError, "zone"),
        (lambda: node.subscriber("a", archives=served, start="resume:"), verbus.InvalidError, "cut short"),
        (lambda: node.subscriber("a").checkpoint(), verbus.InvalidError, "with archives"),
        (lambda: verbus.Confirmations(served, 2), verbus.InvalidError, "2 copies"),
        (lambda: verbus.Archive(ADDRESS, tmp_path / "archive"), verbus.InUseError, "archive"),
        (lambda: verbus.Archive(ADDRESS, tmp_path, compression="zip"), verbus.InvalidError, "lz4"),
        (lambda: verbus.Archive(ADDRESS, tmp_path, keep_seconds=-1), verbus.InvalidError, "keep_seconds"),
        (lambda: verbus.Archive(ADDRESS, tmp_path, keep_bytes=9000, segment_bytes=8192), verbus.InvalidError, "two"),
    ]:
        with pytest.raises(error, match=words):
            call()
