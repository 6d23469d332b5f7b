"""Writes a feed to stdout as length-prefixed records, until every publisher is done. Any loss is an error."""

import argparse
import sys

import verbus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--through", metavar="ADDRESS", help="write what the service `echo` there makes of each")
    arguments = parser.parse_args()

    echo = verbus.Node(arguments.through).client("echo") if arguments.through else None
    with verbus.Node(arguments.address) as node:
        for message in node.subscriber("itch").messages(timeout=60):
            record = echo.call(message, timeout=60) if echo else message.data
            sys.stdout.buffer.write(len(record).to_bytes(2, "big") + record)


if __name__ == "__main__":
    main()
