"""The launcher as a child that can't outlive its parent. Its flags come on standard input, out of sight."""

import json
import os
import signal
import sys
import threading

from text_generation_launcher.main import main


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)  # the router and the shards follow in the same way


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started us may have blocked some
    sys.argv[1:] = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    main()
