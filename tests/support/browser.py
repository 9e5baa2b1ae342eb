"""Chromium, with every complaint and every request of its page written down."""

from contextlib import contextmanager

from tests.support.programs import program

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    # It looks up its maker's hosts at every start.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def browser_page(**options):
    """The page has two more attributes: `problems` and `requested`."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=_FLAGS)
        try:
            page = browser.new_page(**{"viewport": {"width": 1440, "height": 900}, **options})
            page.set_default_timeout(60_000)
            page.problems, page.requested = [], []
            page.on("pageerror", lambda error: page.problems.append(str(error)))
            page.on("dialog", lambda dialog: (page.problems.append("a dialog"), dialog.dismiss()))
            # An HTTP error is the page's to show; a breach of its policy is a problem.
            page.on(
                "console",
                lambda said: "Failed to load" in said.text or page.problems.append(said.text),
            )
            page.on("request", lambda request: page.requested.append(request.url))
            yield page
        finally:
            browser.close()


def open_dashboard(page, url, key=None):
    page.goto(f"{url}/dashboard")
    if key:
        page.fill("#key", key)
        page.press("#key", "Enter")
    page.wait_for_selector("#status:text-is('Live')")
