"""Chromium. One tab and one server show each test's own store, with a stand-in for the GPU."""

import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn
from browser import PATIENCE_MS
from playwright.sync_api import expect, sync_playwright

from gemmsmith.service.server.app import create_app

ABORTED = "htmx:afterRequest", "htmx:sendAbort"  # logged when leaving a page cuts its refresh short

# Lets `refresh` run at once the timers by which a page polls.
TIMERS = """{
  const start = setTimeout, waiting = new Map();
  window.setTimeout = (run, delay) => {
    const id = start(() => (waiting.delete(id), run()), delay);
    if (delay >= 1000) waiting.set(id, run);
    return id;
  };
  window.hurry = () => [...waiting].forEach(([id, run]) => (clearTimeout(id), waiting.delete(id), run()));
}"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def tab():
    chromium = shutil.which("chromium-headless-shell") or shutil.which("chromium")  # the first takes far less CPU
    assert chromium, "these tests need `chromium-headless-shell` or `chromium` on the PATH"
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        context = launched.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.add_init_script(TIMERS)
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


@pytest.fixture(scope="module")
def site():
    async def serve(scope, receive, send):
        await site.app(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        server = uvicorn.Server(uvicorn.Config(serve, lifespan="off", log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield site
        server.should_exit = True
        thread.join()


@pytest.fixture
def visit(tab, site, api):
    """Opens a path. The test fails on any error in the console, any dialog, and any request elsewhere."""
    site.app, faults, allowed = create_app(api.database), [], []

    def logged(message):
        if message.type not in ("error", "warning") or message.text.startswith(ABORTED):
            return
        if expected := next((text for text in allowed if text in message.text), None):
            allowed.remove(expected)
        else:
            faults.append(message.text)

    def requested(request):
        if not request.url.startswith(f"{site.url}/"):
            faults.append(request.url)

    def open_page(path, *refusals):
        """Chromium logs each answer with a 4xx, so a test names the statuses, or other faults, that it will cause."""
        allowed.extend(f"status of {refusal}" if isinstance(refusal, int) else refusal for refusal in refusals)
        tab.goto(site.url + path)
        return tab

    listeners = {"console": logged, "request": requested}
    listeners |= dict.fromkeys(("pageerror", "dialog"), lambda fault: faults.append(fault))
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.emulate_media(color_scheme="light")
    yield open_page
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.context.clear_cookies()
    assert faults == []
