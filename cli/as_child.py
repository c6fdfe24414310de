"""Runs a command that ends with its parent, whose process ID is the first argument.

The parent cannot arrange that between fork and exec, where its gRPC threads may hold locks.
"""

import ctypes
import os
import signal
import sys

from .main import main

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() == int(sys.argv[1]):  # Or else the parent has ended already.
        main(sys.argv[2:])
