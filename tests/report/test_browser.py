"""Both pages, as Chromium shows them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from qforge.cli import main
from tests.analysis.builds import small_cnn
from tests.analysis.squares import builder
from tests.report.models import HOSTILE, recorded, swept

_OFFLINE = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)

_WORST_CONTRAST = """() => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(c => (c / 255) ** 2.2)
        .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
    const behind = e => (c => c == "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : c)
        (getComputedStyle(e).backgroundColor);
    return Math.min(...[...document.querySelectorAll("h1, h2, p, a, b, dd, td, th, pre, text")].map(e => {
        const ratio = light(getComputedStyle(e)[e.tagName == "text" ? "fill" : "color"]) / light(behind(e));
        return Math.max(ratio, 1 / ratio);
    }));
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_OFFLINE.split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A sweep of one real build, one record and one failure, with hostile text wherever a user's can go."""
    cnn = small_cnn(tmp_path_factory.mktemp("pages"), outlier=300, first=HOSTILE)
    folder = cnn.build("sweep/#0 ?", quant__precision_analysis=True).output_dir.parent
    swept(folder / "#0 ?", [f"name={HOSTILE}"])
    recorded(folder / "1", ["name=other"])
    swept(folder / "2", ["name=failed"], status=2, error=HOSTILE)
    assert main(["compare", str(folder)]) == 0
    return folder


@pytest.mark.parametrize(
    ("file", "places"),
    [
        ("#0 ?/report.html", ["#errors", "#worst", "#layers"]),
        ("compare.html", ["#pareto", "#table", "#troubled"]),
    ],
)
def test_a_page_is_offline_legible_and_keeps_names_as_text(browser, folder, file, places):
    with browser.new_page() as page:
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto((folder / file).as_uri())
        assert len(requests) == 1 and not complaints
        assert page.locator("script, img").count() == 0
        assert all(HOSTILE in page.text_content(place) for place in places)

        backgrounds = set()
        for width, scheme in ((1200, "light"), (360, "dark")):
            page.set_viewport_size({"width": width, "height": 700})
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(_WORST_CONTRAST) >= 4.5
            assert page.locator("svg text").first.bounding_box()["height"] >= 12
        assert len(backgrounds) == 2


def test_the_comparison_leads_to_its_csv_and_to_a_layer_of_a_report(browser, folder):
    with browser.new_page() as page:
        page.goto((folder / "compare.html").as_uri())
        with page.expect_download() as download:
            page.click("text=Save as CSV")
        assert Path(download.value.path()).read_bytes() == (folder / "compare.csv").read_bytes()
        page.click("#table a[href$=html]")
        assert page.text_content("#verdict h2") == "Good: the model still does its job"
        page.locator("#errors circle").nth(1).click()
        assert page.text_content("tr:target .name") == "second"


def test_a_detectors_photos_are_linked_and_its_boxes_lie_on_the_objects(browser, tmp_path):
    out = builder(tmp_path)("quant.protect=false", "quant=minmax").output_dir
    assert "base64" not in (out / "report.html").read_text(encoding="utf-8").split("<main>")[1]
    with browser.new_page() as page:
        page.goto((out / "report.html").as_uri())
        sizes = page.eval_on_selector_all("img", "all => all.map(e => [e.naturalWidth, e.naturalHeight])")
        assert sizes == [[64, 32]] * 16 and page.locator("#boxes path").count() == 6
        assert "<b>blue</b>" in page.text_content("#boxes") and "<b>blue</b>" in page.text_content(
            "#pictures"
        )
        photo, name = page.locator(".photo").first, page.text_content("#pictures .name")
        frame, box = photo.bounding_box(), photo.locator(".box").first.bounding_box()
    centre = [
        (box[at] + box[side] / 2 - frame[at]) / frame[side] for at, side in (("x", "width"), ("y", "height"))
    ]
    labels = np.loadtxt(tmp_path / "held_out/labels" / name.replace("png", "txt"))
    assert np.abs(labels[:, 1:3] - centre).max(1).min() < 0.01
