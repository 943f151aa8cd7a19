"""The HTML report in a real browser, which has no way out here."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.awkward import write_awkward_sweep


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_loads_with_no_error_and_no_request(orch, tmp_path):
    assert (
        orch("sweep", write_awkward_sweep(tmp_path, experiments={"main": {}, "groups": {"task": "robustness"}})).status
        == 0
    )
    assert orch("report", "--output", "page.html").status == 0
    events, address = [], (tmp_path / "page.html").as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for kind in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda request: events.append(request.url))
        page.goto(address)
        assert events == [address] and page.locator("script, b").count() == 0
        assert all(label in page.inner_text("body") for label in ("<script>", "[red]", "a_b%", "=1+1", "Provenance"))
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(widths) > 12 and all(widths)
        for width in (1280, 900, 600, 360):
            page.set_viewport_size({"width": width, "height": 800})
            fitting = ".scrolls" if width > 640 else ".scrolls, .results td"  # a wide table scrolls, or becomes cards
            edges = page.eval_on_selector_all(fitting, "all => all.map(each => each.getBoundingClientRect().right)")
            assert max(edges) <= width == page.evaluate("document.documentElement.scrollWidth")
