"""The `heedful` command."""

import os
import signal
import sys

from heedful import _native


def main() -> int:
    """Runs the command on this process's arguments and returns its exit status."""
    # Python's handler only sets a flag, which nothing reads until the command returns.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("HEEDFUL_PYTHON", sys.executable)
    return _native.command(["heedful", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
