"""Serves a run's review page, and uses it as a person would."""

import threading
from contextlib import contextmanager

from comex_fast.jobs.review import start_server


@contextmanager
def serving(run):
    server, address = start_server(run, 0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield address
    finally:
        server.shutdown()


@contextmanager
def client_for(run):
    """For the server's routes without a browser."""
    server, address = start_server(run, 0)
    client = server.app.test_client()
    client.open = lambda path, **options: type(client).open(client, address + path, **options)
    try:
        yield client
    finally:
        server.server_close()


class Tab:
    def __init__(self, browser, address):
        self.page, self.address, self.faults = browser.new_page(), address, []
        self.page.on("request", lambda sent: sent.url.startswith((address, "data:")) or self.faults.append(sent.url))
        self.page.on("dialog", lambda dialog: self.faults.append(dialog.message) or dialog.dismiss())
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.goto(address)
        self.settle()

    def settle(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
            self.settle()

    def type(self, text):
        self.page.keyboard.type(text)
        self.press("Enter")

    def click(self, selector, **options):
        self.page.locator(selector).first.click(**options)
        self.settle()

    def text(self, selector):
        return self.page.locator(selector).inner_text()

    def sizes(self):
        names, sizes = (self.page.locator(f"#classes {part}").all_inner_texts() for part in ("bdi", "span"))
        return dict(zip(names, map(int, sizes), strict=True))

    def shown(self):
        """The paths of the gallery's photos."""
        return self.page.locator("#photos img").evaluate_all("images => images.map((image) => image.alt)")


def by_mouse(tab, button, text):
    tab.click(button)
    tab.page.fill("#typed", text)
    tab.click("#prompt .main")
