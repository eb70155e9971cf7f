"""The doctor's HTML report, in a browser."""

import shutil

import pytest
from patients import planted

import heedful

MARKUP = "<img src=x onerror='document.title = 1'><script>document.title = 2</script>"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    def kernel(q, k, v, causal=False):
        if q.shape[3] == 96:
            raise ValueError(f"unsupported {MARKUP}")
        return planted.v_tile_transposed_and_causal_top_left_1(q, k, v, causal=causal)

    kernel.__qualname__ = MARKUP
    return heedful.doctor(kernel, reproducers=tmp_path_factory.mktemp("reproducers"))


def test_the_page_has_no_markup_of_the_kernel(report):
    assert "<script" not in report.html and report.html.count("&lt;script&gt;") == 3


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_shows_its_heat_maps_and_fetches_nothing(report, tmp_path, width):
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("there is no Chromium")
    (path := tmp_path / "report.html").write_text(report.html)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": width, "height": 900})
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(path.as_uri())

        assert events == [path.as_uri()]
        assert page.title().startswith("faulty") and MARKUP in page.inner_text("h1") and MARKUP in page.inner_text("li")
        assert page.locator(".finding h2 code").all_inner_texts() == ["v-tile-transposed", "causal-top-left"]
        images = page.evaluate("[...document.images].map(image => [image.naturalWidth, image.clientWidth, image.src])")
        assert len(images) == 6 and all(natural > 0 and shown > 200 for natural, shown, _ in images)
        assert images[4][2] != images[5][2], "the weights as read out are not the true ones"
        assert page.evaluate("document.documentElement.scrollWidth") <= width
