"""Finds a Chromium for the playground's tests. As a program, installs one if there is none."""

import os
import shutil
import subprocess
import sys

from playwright.sync_api import Error, sync_playwright

HOW_TO_GET = "install Chromium or Chrome (on Debian, `sudo apt-get install chromium`), and run them again"

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_PLAYWRIGHT_INSTALL = [sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]


def launch(playwright):
    """The first browser that starts: one on PATH, or Playwright's own. None if none does."""
    for path in [*filter(None, map(shutil.which, _NAMES)), None]:
        try:
            return playwright.chromium.launch(executable_path=path, args=_FLAGS)
        except Error:  # such as Ubuntu's `chromium-browser`, which only asks for a snap
            continue
    return None


def _has_browser():
    with sync_playwright() as playwright:
        return launch(playwright) is not None


def _sources():
    """The commands for each build. The system's packages need root, and Playwright's download doesn't."""
    if os.geteuid() == 0 and shutil.which("apt-get"):
        yield [["apt-get", "update"], ["apt-get", "install", "-y", "--no-install-recommends", "chromium"]]
        yield [[*_PLAYWRIGHT_INSTALL, "--with-deps"]]
    else:
        yield [_PLAYWRIGHT_INSTALL]


def main():
    """Failing here is no error: the tests that need a browser say what follows from it."""
    for commands in _sources():
        if _has_browser():
            return
        print(f"Getting a browser for the playground's tests: {' '.join(commands[-1])}")
        for command in commands:
            env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            print(f"That ended with status {done.returncode}; run it yourself to see why")


if __name__ == "__main__":
    main()
