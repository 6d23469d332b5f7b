"""Several producers stream frames to a pool of workers, from their own arrays into the workers' own.

Each frame goes to the least busy worker, which replies with its sum. The producer checks that.
"""

import argparse
import multiprocessing
import struct
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

import numpy as np
import verbus

TIMEOUT = 60
# The frames that a producer has in flight.
DEPTH = 4
# The header of a frame is its number. A reply has that, the worker's, and the frame's sum.
HEADER, REPLY = struct.Struct("<Q"), struct.Struct("<QQd")


def new_frames(count: int, side: int) -> list[verbus.Region]:
    return [verbus.Region(np.empty((side, side), np.float32)) for _ in range(count)]


def work(address: str, worker: int, side: int, producers: int, parent: Connection) -> None:
    with verbus.Node(address) as node, node.server("frames") as server:
        # Enough for all that can be in flight, so that every frame finds an array to land in.
        for region in new_frames(producers * DEPTH, side):
            server.post(region, HEADER.size)
        parent.send(node.advertised_address)
        for request in server:
            if request.placed is None:
                request.reply(b"stopping")
                return
            region = request.placed.region
            total = region.buffer.sum(dtype=np.float64)
            server.post(region, HEADER.size)
            request.reply(REPLY.pack(*HEADER.unpack(request.data), worker, total))


def produce(workers: list[str], side: int, numbers: range) -> Counter[int]:
    """Returns how many frames each worker took."""
    taken: Counter[int] = Counter()
    free = new_frames(DEPTH, side)
    in_flight: deque[tuple[int, verbus.Region, verbus.Future]] = deque()

    def finish_oldest() -> None:
        number, region, future = in_flight.popleft()
        answered, worker, total = REPLY.unpack(future.result())
        if (answered, total) != (number, number * side * side):
            raise RuntimeError(f"frame {number} arrived changed")
        taken[worker] += 1
        region.wait(TIMEOUT)
        free.append(region)

    # A list has the scheme and the options once.
    first, places = urlsplit(workers[0]), ",".join(urlsplit(it).netloc for it in workers)
    with verbus.Node(f"{first.scheme}://{places}?pick=spread&{first.query}") as node:
        client = node.client("frames")
        for number in numbers:
            if not free:
                finish_oldest()
            region = free.pop()
            region.buffer.fill(number)
            in_flight.append((number, region, client.request_from(region, HEADER.pack(number), TIMEOUT)))
        while in_flight:
            finish_oldest()
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="where each worker listens, such as 'rdma://0.0.0.0:0?local=shm'")
    parser.add_argument("--producers", type=int, default=3)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--frames", type=int, default=100, help="of each producer")
    parser.add_argument("--side", type=int, default=1024, help="of a frame, in 4-byte pixels")
    flags = parser.parse_args()

    # A forked child cannot use an RDMA device that its parent has opened.
    spawn, addresses, workers = multiprocessing.get_context("spawn"), [], []
    for number in range(flags.workers):
        ours, theirs = spawn.Pipe()
        workers.append(spawn.Process(target=work, args=(flags.address, number, flags.side, flags.producers, theirs)))
        workers[-1].daemon = True
        workers[-1].start()
        theirs.close()
        addresses.append(ours.recv())

    start, total = time.perf_counter(), flags.producers * flags.frames
    with ProcessPoolExecutor(flags.producers, spawn) as pool:
        shares = [range(first, total, flags.producers) for first in range(flags.producers)]
        jobs = [pool.submit(produce, addresses, flags.side, share) for share in shares]
        taken = sum((job.result() for job in jobs), Counter[int]())
    seconds = time.perf_counter() - start

    for address, worker in zip(addresses, workers, strict=True):
        verbus.Node(address).client("frames").call(b"", TIMEOUT)
        worker.join()
    counts = [taken[number] for number in range(flags.workers)]
    print(f"{sum(counts)} frames verified in {seconds:.1f} s; the workers took {counts}")


if __name__ == "__main__":
    main()
