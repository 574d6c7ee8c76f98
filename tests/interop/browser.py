"""Headless Chromium for the viewer's tests."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def open_page():
    """A page on which no script may fail."""
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome")
        # Without the content policy, so that the page's own code has to keep text from running.
        page = playwright.chromium.launch(executable_path=path, args=QUIET).new_page(bypass_csp=True)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def value_of(place, label):
    """The value that stands under a label."""
    return place.locator(f'dt:text-is("{label}") + dd')
