"""The `tapebus` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python would only note a Ctrl-C, to raise once the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv[1:], [sys.executable, "-m", "tapebus"])


if __name__ == "__main__":
    sys.exit(main())
