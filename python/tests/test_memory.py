"""Loans, regions, tokens and wait sets."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import verbus
from verbus import aio

TIMEOUT = 30
COUNT = 100_000


@pytest.fixture(params=["shm://memory", "tcp://127.0.0.1:0"])
def node(request):
    with verbus.Node(f"{request.param}?grace=0") as node:
        yield node


@pytest.fixture
def service(node):
    server, client = node.server("work"), node.client("work")
    client.wait_for_server(TIMEOUT)
    return server, client


@pytest.fixture
def remotes(service):
    """The server's end of a connection, and the client's."""
    server, client = service
    client.request(b"")
    return server.receive(TIMEOUT).remote(), client.remote()


def test_a_loan_is_written_in_place_and_sent_unless_its_block_raises(source, feed):
    with pytest.raises(KeyError), source.loan(3) as loan:
        raise KeyError
    with source.loan(8 * COUNT) as loan:
        np.frombuffer(data := loan.data, np.int64)[:] = np.arange(COUNT)
        with pytest.raises(verbus.InUseError, match="loan"):
            source.send(b"")
    assert np.array_equal(np.frombuffer(feed.receive(TIMEOUT), np.int64), np.arange(COUNT))
    with pytest.raises(ValueError, match="released"):
        data[0] = 1
    with pytest.raises(verbus.ClosedError):
        loan.send()


@pytest.mark.parametrize(
    "view_of", [lambda data: data[:], lambda data: np.frombuffer(data, "u1"), lambda data: np.ndarray(1, "u1", data)]
)
def test_a_loan_outlasts_its_views(source, feed, view_of):
    loan = source.loan(1)
    view = view_of(loan.data)
    with pytest.raises(verbus.InUseError, match="still exists"):
        loan.send()
    view[0] = 7
    del view
    loan.send()
    assert feed.receive(TIMEOUT).data == b"\7"

    view = view_of(source.loan(1).data)
    with pytest.raises(verbus.InUseError, match="loan"):
        source.send(b"early")
    del view
    source.send(b"late")
    assert feed.receive(TIMEOUT).data == b"late"


def test_a_view_keeps_its_memory_after_its_node_and_thread_have_ended():
    # The loan is never freed, and would tie this process's counters to this test's VERBUS_DIR.
    subprocess.run([sys.executable, __file__], check=True, timeout=TIMEOUT)


def use_a_view_after_its_thread():
    def lend():
        with pytest.raises(KeyError), verbus.Node("shm://ended?grace=0") as node:
            views.append(np.frombuffer(node.publisher("a").loan(4096).data, "u1"))
            raise KeyError

    views, thread = [], threading.Thread(target=lend)
    thread.start()
    thread.join()
    views[0][:] = 1
    assert views[0].sum() == 4096


def test_requests_and_replies_take_loans(service):
    server, client = service
    with client.loan(3) as loan:
        loan.data[:] = b"ask"
        future = loan.send()
    request = server.receive(TIMEOUT)
    with request.loan(6) as loan:
        loan.data[:] = request.data * 2
    assert future.result() == b"askask"

    future = client.request(b"")
    server.receive(TIMEOUT).loan(1).discard()
    with pytest.raises(verbus.FailedError):
        future.result()


def test_a_message_goes_from_one_array_into_another(source, feed):
    ours, theirs = verbus.Region(np.arange(COUNT)), verbus.Region(np.zeros(COUNT + 2, np.int64))
    feed.post(theirs.span(8), header_size=4)
    source.send(b"tiny")
    source.send_from(ours, b"head")
    assert feed.receive(TIMEOUT).placed is None and not theirs.is_free
    message = feed.receive(TIMEOUT)
    placed = message.placed
    assert (message.data, placed.region, placed.offset, placed.size) == (b"head", theirs, 8, ours.size)
    assert theirs.is_free and np.array_equal(theirs.buffer, [0, *range(COUNT), 0])
    ours.wait(TIMEOUT)

    source.send_from(verbus.Region(b"read-only").span(5, 4))
    assert feed.receive(TIMEOUT).data == b"only"


def test_a_request_and_its_reply_go_from_one_array_into_another(service):
    server, client = service
    sent, served, back = (verbus.Region(np.full(COUNT, value)) for value in (1, 0, 0))
    server.post(served, 2)
    client.post(back)
    with pytest.raises(verbus.InUseError, match="placed"):
        client.call(b"")
    future = client.request_from(sent, b"to")
    request = server.receive(TIMEOUT)
    assert (request.data, request.placed.region) == (b"to", served)
    served.buffer[:] += 1
    request.reply_from(served)
    assert (future.result(), future.placed.size, back.buffer.sum()) == (b"", back.size, 2 * COUNT)


def test_a_buffer_lives_and_keeps_its_size_for_as_long_as_it_is_in_use(feed):
    array, growable = np.zeros(8), bytearray(8)
    alive, region = weakref.ref(array), verbus.Region(growable)
    feed.post(verbus.Region(array))
    feed.post(region)
    with pytest.raises(verbus.TimedOutError, match="posted"):
        region.wait(0)
    region.close()
    del array
    gc.collect()
    assert alive() is not None
    with pytest.raises(BufferError):
        growable.clear()
    feed.cancel_posts()
    feed.receive_batch(timeout=0.001)
    growable.clear()
    assert alive() is None


def test_other_threads_run_while_a_large_message_is_copied():
    def count():
        while not stop.wait(0.0001):
            turns.append(None)

    turns, stop, interval = [], threading.Event(), sys.getswitchinterval()
    with verbus.Node("shm://gil?grace=0") as node:
        source, feed = node.publisher("a"), node.subscriber("a")
        source.wait_for_subscribers(1, TIMEOUT)
        data, counter = bytes(8 << 20), threading.Thread(target=count)
        # So that the counter gets the GIL only if a call gives it up.
        sys.setswitchinterval(1000)
        counter.start()
        try:
            has_run = set()
            for _ in range(100):
                for name, call in [("send", lambda: source.send(data, 0)), ("receive", lambda: feed.receive(0))]:
                    turns.clear()
                    call()
                    has_run.update([name] if turns else [])
                if len(has_run) == 2:
                    break
            assert has_run == {"send", "receive"}
        finally:
            sys.setswitchinterval(interval)
            stop.set()
            counter.join()


def test_bad_memory_is_refused(source, feed):
    for array, error, words in [
        (np.zeros((4, 4)).T, ValueError, "transpose"),
        (np.zeros(4)[::2], ValueError, "contiguous"),
        (np.array([None]), TypeError, "objects"),
    ]:
        with pytest.raises(error, match=words):
            verbus.Region(array)
    with pytest.raises(TypeError, match="verbus.Region"):
        source.send_from(b"bare")
    with pytest.raises(ValueError, match="not inside"):
        verbus.Region(b"four").span(1, 4)
    with pytest.raises(verbus.InvalidError, match="read-only"):
        feed.post(verbus.Region(b"four"))
    with pytest.raises(verbus.TooLargeError, match="256"):
        source.send_from(verbus.Region(b""), bytes(257))
    feed.post(region := verbus.Region(bytearray(4)))
    with pytest.raises(verbus.InUseError, match="written"):
        source.send_from(region)
    with pytest.raises(verbus.InUseError, match="posted"):
        feed.receive_into(bytearray(4))


def test_a_token_lets_the_peer_get_and_put_until_it_is_revoked(remotes):
    owner, remote = remotes
    exposed, own = verbus.Region(np.arange(COUNT)), verbus.Region(np.zeros(COUNT, np.int64))
    with owner.expose(exposed, "rw") as exposure:
        token = exposure.token
        remote.get(token, own, timeout=TIMEOUT)
        assert verbus.token_size(token) == own.size and np.array_equal(own.buffer, np.arange(COUNT))
        remote.put(token, own.span(8 * 5, 8), offset=8, timeout=TIMEOUT)
        started = remote.start(gets=[(token, own.span(0, 8), 8)], puts=[(token, own.span(8 * 9, 8), 0)])
        assert remote.completions(TIMEOUT) == [(started, None)] and own.buffer[0] == 5
        with pytest.raises(verbus.InvalidError):
            remote.get(token, own, offset=1)
    exposed.wait(TIMEOUT)
    assert list(exposed.buffer[:3]) == [9, 5, 2]
    with pytest.raises(verbus.RefusedError):
        remote.get(token, own, timeout=TIMEOUT)
    with owner.expose(exposed) as exposure, pytest.raises(verbus.RefusedError):
        remote.put(exposure.token, own)


def test_a_wait_set_returns_the_ready_handles(node, source, feed):
    waits, servers = node.wait_set(), [node.server(f"s{number}") for number in range(100)]
    for server in servers:
        waits.add(server)
    client = node.client("s77")
    client.wait_for_server(TIMEOUT)
    client.request(b"")
    assert waits.wait(TIMEOUT) == [servers[77]]
    servers[77].receive(TIMEOUT).reply(b"")

    # The subscriber has taken this message from its stream, and keeps it for the next call.
    waits.add(feed)
    source.send(b"too long")
    with pytest.raises(verbus.WrongSizeError):
        feed.receive_into(bytearray(1), TIMEOUT)
    assert feed in waits.wait(0) and not node.arm(waits)
    feed.receive(0)
    servers[0].close()
    assert waits.remove(feed) and not waits.remove(feed) and len(waits) == 99
    assert waits.remove(servers[77]) and waits.wait(0) == []


def test_a_client_in_a_wait_set_is_not_ready_for_ever(node):
    waits, server = node.wait_set(), node.server("s")
    waits.add(client := node.client("s"))
    assert waits.wait(TIMEOUT) == [client]
    assert any(waits.wait(0) == [] for _ in range(100))
    client.wait_for_server(TIMEOUT)
    future = client.request(b"")
    server.receive(TIMEOUT).reply(b"done")
    assert waits.wait(TIMEOUT) == [client] and future.result() == b"done"


@pytest.mark.parametrize("address", ["shm://memory?grace=0", "tcp://127.0.0.1:0?grace=0"])
def test_asyncio_has_the_same(address):
    async def serve(server, waits, exposed):
        assert await waits.wait() == [server]
        request = await server.receive()
        exposure = server.remote(request).expose(exposed, "rw")
        request.reply_from(verbus.Region(exposure.token), request.data)
        return exposure

    async def main():
        async with aio.Node(address) as node, asyncio.timeout(TIMEOUT):
            source, server = node.publisher("a"), node.server("work")
            feed, client, waits = node.subscriber("a"), node.client("work"), node.wait_set()
            await source.wait_for_subscribers()
            ours, theirs = verbus.Region(np.arange(COUNT)), verbus.Region(np.zeros(COUNT, np.int64))
            feed.post(theirs)
            with await source.loan(0):
                pass
            await source.send_from(ours)
            assert [(await feed.receive()).placed is None for _ in range(2)] == [True, False]
            await node.wait_until_free(ours)

            waits.add(server)
            client.post(token := verbus.Region(bytearray(24)), 2)
            exposure, ended = await asyncio.gather(
                serve(server, waits, theirs), client.request_from(verbus.Region(b"i"), b"h")
            )
            assert (ended.result(), ended.placed.region) == (b"hi", token)
            remote, parts = client.remote(), verbus.Region(np.zeros(8, np.int64))
            abandoned = asyncio.create_task(remote.get(token.buffer, ours))
            await asyncio.sleep(0)
            abandoned.cancel()
            await asyncio.gather(*(remote.get(token.buffer, parts.span(8 * n, 8), 80 * n) for n in range(8)))
            await remote.put(token.buffer, parts)
            exposure.revoke()
            await node.wait_until_free(theirs)
            assert list(theirs.buffer[:9]) == [*range(0, 80, 10), 8]

    asyncio.run(main())


if __name__ == "__main__":
    use_a_view_after_its_thread()
