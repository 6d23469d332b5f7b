"""A stream of 1 MiB messages from Python to Python on TCP, beside pyzmq. Each style has two processes of its own."""

import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

import cells
import verbus

ROUNDS = 15
MESSAGES = 400
PAYLOAD = bytes(range(256)) * 4096
PEER = "pyzmq `copy=False`"
STYLES = ["`send_from`, `post`", "`send`, `receive`", PEER, "pyzmq `recv_into`", "pyzmq `send`, `recv`"]

# Sends one message, and receives one.
Calls = tuple[Callable[[], object], Callable[[], bytes | bytearray | memoryview]]


def verbus_calls(style: str, own: str, other: str, payload: bytes) -> Calls:
    source, feed = verbus.Node(own).publisher("a"), verbus.Node(other).subscriber("a")
    source.wait_for_subscribers(1, cells.TIMEOUT)
    messages = feed.messages()
    if style == STYLES[1]:
        return lambda: source.send(payload), lambda: next(messages).data
    region = verbus.Region(payload)
    # One is being filled while the other is read.
    for _ in range(2):
        feed.post(verbus.Region(bytearray(len(PAYLOAD))))

    def receive() -> memoryview:
        placed = cast("verbus.Span", next(messages).placed)
        feed.post(placed.region)
        return memoryview(placed.region.buffer)[: placed.size]

    return lambda: source.send_from(region), receive


def pyzmq_calls(style: str, own: str, other: str, payload: bytes) -> Calls:
    import zmq

    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    sender, receiver = context.socket(zmq.PUSH), context.socket(zmq.PULL)
    sender.bind(own)
    receiver.connect(other)
    if style == STYLES[4]:
        return lambda: sender.send(payload), receiver.recv
    array = memoryview(bytearray(len(PAYLOAD)))
    return (
        lambda: sender.send(payload, copy=False),
        (lambda: receiver.recv(copy=False).buffer) if style == PEER else (lambda: array[: receiver.recv_into(array)]),
    )


def drive(style: str, role: str, own: str, other: str) -> None:
    calls = pyzmq_calls if style.startswith("pyzmq") else verbus_calls
    send, receive = calls(style, own, other, PAYLOAD if role == "send" else b"done")
    if role == "send":
        for _ in sys.stdin:
            start = time.perf_counter()
            for _ in range(MESSAGES):
                send()
            receive()
            print(time.perf_counter() - start, flush=True)
        return
    while True:
        # Comparing them all would take as long as receiving them.
        if any(len(receive()) != len(PAYLOAD) for _ in range(MESSAGES - 1)) or not PAYLOAD.startswith(receive()):
            raise RuntimeError("a message arrived changed")
        send()


def measure() -> dict[str, list[int]]:
    """Each style's bytes a second, in rounds that take turns."""
    with ExitStack() as stack:
        senders, receivers = {}, []
        for style in STYLES:
            out, back = (f"tcp://127.0.0.1:{cells.free_port()}" for _ in range(2))
            command = [sys.executable, __file__, style]
            receivers.append(cells.start(stack, [*command, "receive", back, out]))
            senders[style] = cells.start(stack, [*command, "send", out, back], subprocess.PIPE, subprocess.PIPE)

        def rate(sender: subprocess.Popen[str]) -> int:
            print(file=sender.stdin, flush=True)
            return round(MESSAGES * len(PAYLOAD) / float(cells.read_line(sender.stdout)))

        rounds = [[rate(sender) for sender in senders.values()] for _ in range(1 + ROUNDS)]
        # All stop before any dies, so that none reports the loss of another.
        for process in receivers:
            process.send_signal(signal.SIGSTOP)
    return {style: [each[index] for each in rounds[1:]] for index, style in enumerate(STYLES)}


if __name__ == "__main__":
    drive(*sys.argv[1:])
