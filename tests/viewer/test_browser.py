import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from tests.viewer.conftest import MARKUP

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# WebGL without a GPU, and no way out of this computer.
FLAGS = ["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_every_kind_of_result_in_chromium(out, view):
    shutil.copy(out / "a.csv.inputs.json", out / f"{MARKUP}.csv.inputs.json")
    shutil.copy(out / "a.csv", out / f"{MARKUP}.csv")
    viewer, requests, errors = view(out), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        tab = browser.new_page(viewport={"width": 900, "height": 560})
        tab.set_default_timeout(120_000)
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("pageerror", lambda error: errors.append(error))

        def wait_until(condition):
            for _ in range(200):
                viewer.refresh(0)
                if condition():
                    return
                tab.wait_for_timeout(300)
            pytest.fail("the page never showed it")

        def pixels(condition):
            """Below the notice about software rendering, and left of the panel."""
            shot = tab.screenshot(clip={"x": 0, "y": 200, "width": 560, "height": 360})
            return condition(*np.asarray(Image.open(io.BytesIO(shot)).convert("RGB"), int).T).sum()

        def choose(name):
            tab.get_by_label("Result", exact=True).first.click()
            tab.get_by_role("option", name=name, exact=True).click()

        tab.goto(viewer.url)
        wait_until(lambda: pixels(lambda red, green, blue: red > blue + 15) > 2000)
        tab.get_by_role("slider").press("ArrowRight")
        wait_until(tab.get_by_text("Frame 1:").count)
        tab.get_by_role("slider").press("ArrowRight")
        wait_until(tab.get_by_text("Frame 2: nobody found").count)

        choose("match.npz")
        wait_until(lambda: pixels(lambda red, green, blue: abs(red - blue) > 100) > 2000)

        choose(f"{MARKUP}.csv")
        wait_until(tab.get_by_text(f"Needs review: {MARKUP}").count)
        assert tab.locator("img[src=x]").count() == 0
        assert tab.title() == "meshattn"

        find = tab.get_by_label("Find", exact=True).first
        find.click()
        find.press_sequentially("acrom")
        wait_until(lambda: tab.get_by_role("option").count() == 2)
        tab.get_by_role("option", name="Lt. Acromion").click()
        wait_until(tab.get_by_text("Confidence 0.90").count)
        browser.close()
    assert not errors
    origin = viewer.url.rpartition("/")[0]
    assert {url.removeprefix("blob:").startswith((origin, "data:")) for url in requests} == {True}
