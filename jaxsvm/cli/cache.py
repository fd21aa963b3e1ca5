"""JAX's persistent compilation cache, set up through the environment before JAX is imported."""

import os
import re
from pathlib import Path

from jaxsvm.cli.messages import say

MAX_BYTES = 256 << 20
# JAX's warning about a damaged entry. It names the program, with which an entry's name starts.
UNREADABLE = r"Error reading persistent compilation cache entry for '([\w.-]+)'"


def configure(enabled: bool) -> None:
    if not enabled or os.environ.get("JAXSVM_NO_CACHE"):
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        return
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        try:
            folder = _private_folder()
            _prune(folder)
        except (OSError, RuntimeError) as error:
            say(f"warning: compiled code will not be kept: {error}")
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    # A command runs many programs that each compile in less than JAX's threshold of a second.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def discard_unreadable(warning: str) -> bool:
    """Delete the entries that a warning from JAX is about. Returns whether there were any.

    JAX neither writes an entry atomically nor replaces one, so a process that is killed can leave
    half of one for ever. The warning comes before JAX compiles, so the same run stores a new one.
    """
    found, folder = re.match(UNREADABLE, warning), os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if not found or not folder:
        return False
    try:
        entries = list(Path(folder).glob(f"{found[1]}-*-cache"))
        for path in entries:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)


def _private_folder() -> Path:
    """JAX runs the code that it finds in its cache, so nobody else may be able to write there."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    folder = (base if base.is_absolute() else Path.home() / ".cache") / "jaxsvm"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if os.name == "posix" and (found.st_uid != os.getuid() or found.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _prune(folder: Path) -> None:
    """Keep the newest programs that fit in MAX_BYTES."""
    entries = [(path.stat(), path) for path in folder.glob("*-cache")]
    total = 0
    for found, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += found.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
