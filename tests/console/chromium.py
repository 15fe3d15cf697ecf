"""Headless Chromium, from PATH."""

import contextlib
import shutil
import tempfile

from playwright.sync_api import sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-component-update", "--no-proxy-server"]


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "install chromium, or run tests/packages.sh"
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        variables = {"HOME": home, "PATH": "/usr/bin:/bin"}
        with playwright.chromium.launch(
            executable_path=program, args=FLAGS, env=variables
        ) as browser:
            yield browser
