"""The exceptions. Each one's text names the cause and, where there is one, the fix."""

from ._native import Gap


class Error(Exception):
    """Any failure of verbus."""


class InvalidError(Error, ValueError):
    """An address, option, topic, pattern or service name is not valid."""


class UnsupportedError(Error):
    """This build, host or device cannot do what the address asks for."""


class InUseError(Error):
    """Someone else has the address, lane, service or handle, or a region or a loan is in use."""


class ExhaustedError(Error):
    """A limit was reached: memory, locked memory, descriptors, peers or topics."""


class TimedOutError(Error, TimeoutError):
    """The time allowed ran out."""


class BackPressuredError(TimedOutError):
    """A subscriber is behind, so there was no room in time. The message was not sent."""

    rows_sent: int
    """Set by `Publisher.send_rows`."""


class UnreachableError(Error):
    """Nobody answers at the address."""


class RefusedError(Error):
    """The peer refused the connection."""


class PeerLostError(Error):
    """The peer died, or the link to it broke."""


class ProtocolError(Error):
    """The peer has another version, or sent bytes that cannot be parsed."""


class UnknownServiceError(Error):
    """The server does not have the service."""


class TooLargeError(Error, ValueError):
    """A message or a reply is over a size limit."""


class WrongSizeError(Error, ValueError):
    """The next message, or its topic, does not fit a row of `Subscriber.receive_into`. It stays queued."""


class ClosedError(Error):
    """The handle is closed, or the request has been answered."""


class WrongThreadError(Error):
    """The handle was made by another thread, or before a fork."""


class MessagesLostError(Error):
    """`Subscriber.messages` or `Subscriber.receive_into` has met a gap."""

    gap: Gap


class LostError(Error):
    """Too few archives have some messages, so they will never be confirmed."""


class CallError(Error):
    """A request ended without a reply."""


class NeverSentError(CallError):
    """No server saw the request, so it is safe to send again."""


class OutcomeUnknownError(CallError):
    """The server may or may not have acted: time ran out, or the server was lost."""


class FailedError(CallError):
    """The server answered with an error."""
