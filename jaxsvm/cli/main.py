"""Run a command, and turn whatever goes wrong into one line and an exit status."""

import argparse
import gc
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxsvm.cli.arguments import parse
from jaxsvm.cli.messages import Exit, say

# More objects than importing JAX makes. None of those is garbage, so a search would be wasted.
_OBJECTS_PER_COLLECTION = 500_000


def main(argv: Sequence[str]) -> int:
    """Run a command inside this process, whose settings stay as they are. Returns its status."""
    return _run(parse(argv))


def console() -> NoReturn:
    """Run the command that this process was started for."""
    args = parse(sys.argv[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # labels go out as they came in
    if args.no_cache or os.environ.get("JAXSVM_NO_CACHE"):
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # JAX reads it on import
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    status = _run(args)
    if status == Exit.PIPE_CLOSED:  # or Python would complain as it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # or Python would search all of JAX's objects for garbage at exit
    sys.exit(status)


def _run(args: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = importlib.import_module(f"jaxsvm.cli.{args.module}").run(args)
        sys.stdout.flush()
        return int(status or Exit.OK)
    except BrokenPipeError:
        return Exit.PIPE_CLOSED
    except KeyboardInterrupt:
        say("interrupted")
        return Exit.INTERRUPTED
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except MemoryError as error:
        say(f"error: out of memory. {error}")
    except (ValueError, ModuleNotFoundError) as error:
        say(f"error: {error}")
    return Exit.ERROR


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"warning: {message}")
