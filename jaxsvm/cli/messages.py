"""What a command tells its caller, besides its results."""

import enum
import sys


class Exit(enum.IntEnum):
    """The exit statuses. The last two are a shell's, for SIGINT and SIGPIPE."""

    OK = 0
    ERROR = 1
    USAGE = 2
    NOT_CONVERGED = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def say(message: str) -> None:
    """One line on standard error."""
    print("jaxsvm:", " ".join(message.splitlines()), file=sys.stderr)


def note(message: str) -> None:
    say(f"note: {message}")


def show(name: str, value: object) -> None:
    """One line of a report, on standard output."""
    print(f"{name + ':':<18}{value}", flush=True)
