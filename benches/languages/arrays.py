"""Moves a NumPy array between two lab hosts in each way, beside perftest, and counts the CPU's copies.

benches/languages/lab-arrays starts it on both. Host 2 sends, gets, puts and times, and host 1 does as it is asked.
"""

import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import verbus

TIMEOUT = 300
SIZE = 64 << 20
# No command is longer, so none is placed in the array.
HEADER = b"array".ljust(16)
PEERS = {"publish": "ib_read_bw", "request": "ib_read_bw", "get": "ib_read_bw", "put": "ib_write_bw"}
PORT = 18515

PATTERN = verbus.Region(np.arange(SIZE // 8))
TARGET = verbus.Region(np.zeros(SIZE // 8, np.int64))
NODES = [verbus.Node(f"rdma://192.0.2.{host}:7000?max_message=128MiB") for host in (1, 2)]


def copies() -> list[int]:
    """The bytes that this process has copied: as verbus counts them, and as copies.c does."""
    counted = sum(row.bytes_copied for node in NODES for row in node.stats() if row.peer is None)
    return [counted, ctypes.c_ulong.in_dll(ctypes.CDLL(None), "copied_bytes").value]


def check_and_clear(size: int) -> None:
    if not np.array_equal(TARGET.buffer[: size // 8], PATTERN.buffer[: size // 8]):
        raise RuntimeError("the array arrived changed")
    TARGET.buffer[: size // 8] = 0


def perftest(name: str, *server: str) -> subprocess.Popen[str]:
    # The array's bytes in messages of 1 MiB, since on Soft-RoCE it is slower with several of 64 MiB in flight.
    command = [
        name,
        "--CPU-freq",
        "--ib-dev=rxe0",
        f"--port={PORT}",
        f"--size={1 << 20}",
        f"--iters={SIZE >> 20}",
        *server,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "LD_PRELOAD": ""})


def serve() -> None:
    server, feed, exposures = NODES[0].server("arrays"), NODES[1].subscriber("arrays"), []
    for request in server:
        command, _, argument = request.data[: len(HEADER)].decode().partition(" ")
        answer = b""
        if command == "perftest":
            with perftest(f"ib_{argument}_bw") as process:
                while not re.search(f":{PORT:04X} 0+:0000 0A", Path("/proc/net/tcp").read_text()):
                    time.sleep(0.1)
                request.reply(b"")
                process.communicate()
            continue
        elif command in ("publish", "request"):
            (feed if command == "publish" else server).post(TARGET, len(HEADER))
        elif command in ("get", "put"):
            remote = request.remote()
            exposures.append(remote.expose(PATTERN) if command == "get" else remote.expose(TARGET, "w"))
            answer = exposures[0].token
        elif command == "receive":
            feed.receive(TIMEOUT)
        elif command == "copies":
            answer = json.dumps(copies()).encode()
        elif command == "check":
            exposures.clear()
            TARGET.wait(TIMEOUT)
            check_and_clear(int(argument))
        request.reply(answer)
        if command == "stop":
            return server.close()


def drive(rounds: int, out: Path) -> None:
    source, client = NODES[1].publisher("arrays"), NODES[0].client("arrays")
    source.wait_for_subscribers(1, TIMEOUT)
    client.wait_for_server(TIMEOUT)
    remote, ask = client.remote(), partial(client.call, timeout=TIMEOUT)

    def publish(_: bytes, size: int) -> None:
        source.send_from(PATTERN.span(0, size), HEADER)
        ask(b"receive")

    moves: dict[str, Callable[[bytes, int], object]] = {
        "publish": publish,
        "request": lambda _, size: client.request_from(PATTERN.span(0, size), HEADER, TIMEOUT).result(),
        "get": lambda token, size: remote.get(token, TARGET.span(0, size), timeout=TIMEOUT),
        "put": lambda token, size: remote.put(token, PATTERN.span(0, size), timeout=TIMEOUT),
    }

    def move(way: str, size: int) -> dict[str, float]:
        token = ask(way.encode())
        before = np.add(copies(), json.loads(ask(b"copies")))
        start = time.perf_counter()
        moves[way](token, size)
        seconds = time.perf_counter() - start
        counted, interposed = np.add(copies(), json.loads(ask(b"copies"))) - before
        ask(b"check %d" % (0 if way == "get" else size))
        check_and_clear(size if way == "get" else 0)
        return {"bytes_per_s": size / seconds, "bytes_copied": int(counted), "memcpy_bytes": int(interposed)}

    def time_perftest(name: str) -> float:
        ask(b"perftest " + name.encode()[3:-3])
        row = perftest(name, "192.0.2.1").communicate()[0].splitlines()[-2].split()
        return float(row[3]) * (1 << 20)

    before = copies()
    ask(bytes(1 << 20))
    if min(np.subtract(copies(), before)) < 1 << 20:
        raise RuntimeError("a counter has missed the copy that a plain request makes")
    # The first use registers the arrays, which perftest does not time either.
    for way in PEERS:
        move(way, 1 << 20)
    results: dict[str, list[dict[str, float]]] = {way: [] for way in PEERS}
    for _ in range(rounds):
        for name in dict.fromkeys(PEERS.values()):
            theirs = time_perftest(name)
            for way in (way for way, peer in PEERS.items() if peer == name):
                ours = move(way, SIZE)
                results[way].append({**ours, "perftest": theirs, "ratio": ours["bytes_per_s"] / theirs})
    ask(b"stop")

    about = {"benchmark": "lab-arrays", "emulated": True, "commit": os.environ["VERBUS_COMMIT"], "size": SIZE}
    out.write_text(json.dumps({**about, "peers": PEERS, "rounds": results}) + "\n")
    print("| 64 MiB by | MB/s | perftest | Ratio (range) | `bytes_copied` | Bytes in `memcpy` |\n" + "|---" * 6 + "|")
    for way, each in results.items():
        of = {key: [it[key] for it in each] for key in each[0]}
        ours_mb, theirs_mb = (statistics.median(of[key]) / 1e6 for key in ("bytes_per_s", "perftest"))
        ratio = f"{statistics.median(of['ratio']):.2f} ({min(of['ratio']):.2f} to {max(of['ratio']):.2f})"
        copied = f"{max(of['bytes_copied'])} | {max(of['memcpy_bytes'])}"
        print(f"| {way} | {ours_mb:.0f} | `{PEERS[way]}` {theirs_mb:.0f} | {ratio} | {copied} |")


if __name__ == "__main__":
    serve() if os.environ["LAB_HOST"] == "1" else drive(int(sys.argv[1]), Path(sys.argv[2]))
