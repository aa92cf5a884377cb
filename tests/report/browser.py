"""Opening our pages in headless Chromium: the one that WORLDGAUGE_CHROMIUM names, or else the one on PATH."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome")


@dataclass
class Visit:
    page: Any
    """Playwright's."""
    errors: list[str] = field(default_factory=list)
    """Console errors and warnings, uncaught exceptions, and dialogs."""
    requests: list[str] = field(default_factory=list)
    """Everything that the page asked for beyond itself. None of it is sent."""


@contextmanager
def chromium():
    """A browser. It skips the test where there is none."""
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed.")
    path = os.environ.get("WORLDGAUGE_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not path:
        pytest.skip("There is no Chromium on PATH, and WORLDGAUGE_CHROMIUM is not set.")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def visit(browser, file, width=1100):
    """Open a file, offline."""
    address = file.resolve().as_uri()
    context = browser.new_context(viewport={"width": width, "height": 900}, offline=True)
    seen = Visit(context.new_page())

    def route(route):
        if route.request.url == address:
            route.continue_()
        else:
            seen.requests.append(route.request.url)
            route.abort()

    def console(message):
        if message.type in ("error", "warning"):
            seen.errors.append(message.text)

    def dialog(dialog):
        seen.errors.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    context.route("**/*", route)
    seen.page.on("console", console)
    seen.page.on("dialog", dialog)
    seen.page.on("pageerror", lambda error: seen.errors.append(str(error)))
    try:
        seen.page.goto(address)
        yield seen
    finally:
        context.close()
