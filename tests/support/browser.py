"""Open a report in a real browser."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support import needs

SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(2)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextmanager
def opened(path, width):
    """Every page must fit, make no request, and run nothing."""
    chromium = needs.program("chromium")
    requests, trouble = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        for event in ("dialog", "console", "pageerror"):
            page.on(event, lambda item: trouble.append(item))
        page.goto(path.as_uri())
        assert page.locator("script, img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        yield page
    assert (requests, trouble) == ([path.as_uri()], [])
