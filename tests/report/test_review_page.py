"""A reviewer's steps, in Chromium."""

import csv
import os
import re
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import ovdu
from ovdu.data.pictures import loose_picture, verify
from ovdu.report import review_page
from ovdu.runs.sorted_folder import write_sorted
from ovdu.sorting.piles import Heap, Place, pile_of
from ovdu.sorting.words import Words

WORDS = Words(describe=("ink",))
FLAGS = "--headless --disable-gpu --disable-quic --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def heap(data, tmp_path_factory):
    """First come five inks that the words got wrong, the first of them with an awkward name."""
    files = sorted(data.rglob("*.png"))
    files[0] = Path(shutil.copy(files[0], tmp_path_factory.mktemp("heap") / 'a "b",\n#<i>é.png'))
    scores = [-0.3 if place < 5 else 1.0 if "ink" in file.parts else -1.0 for place, file in enumerate(files)]
    samples = verify(map(loose_picture, files))[0]
    return Heap(
        {each: Place(pile_of(score), score) for each, score in zip(samples, scores, strict=True)}, WORDS
    )


@pytest.fixture(scope="module")
def browser():
    program, driver = (
        shutil.which("chromium") or shutil.which("chromium-browser"),
        shutil.which("chromedriver"),
    )
    if not (program and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "There is no Chromium with its driver on PATH."
        )
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"performance": "ALL"})
    options.add_experimental_option("perfLoggingPrefs", {"enableNetwork": False})
    for flag in FLAGS.split() + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Reviewer:
    def __init__(self, browser, folder):
        self.browser, self.folder, self.run = browser, folder, browser.execute_script
        browser.execute_cdp_cmd(
            "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)}
        )
        self.resize(1366)

    def resize(self, width):
        screen = {"width": width, "height": 768, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def open(self, name="sorted"):
        self.browser.get((self.folder / name / "review.html").as_uri())

    def find(self, selector, card=None):
        within = "" if card is None else f"#cards figure:nth-child({card + 1}) "
        return self.browser.find_element("css selector", within + selector)

    def press(self, key, held=None):
        keys = ActionChains(self.browser)
        (keys.key_down(held).send_keys(key).key_up(held) if held else keys.send_keys(key)).perform()

    def wait(self, condition):
        return WebDriverWait(self.browser, 60, 0.05).until(lambda _: condition())

    def save(self):
        """The file that the page's command names."""
        self.find("#save").click()
        path = self.folder / re.search(r"ovdu unlearn ~/Downloads/(\S+)", self.find("#saving").text)[1]
        self.wait(path.exists)
        return path.rename(path.with_name(f"{time.monotonic_ns()}.csv"))

    def load(self, path):
        self.find("#file").send_keys(str(path))
        self.wait(lambda: path.name in self.find("#message").text)
        return self.find("#message").text

    @property
    def moved(self):
        return int(self.find("#show-moved b").text)

    @property
    def is_warned_on_leaving(self):
        """The driver answers the browser's question itself, and logs it."""
        self.browser.get_log("performance")
        self.browser.refresh()
        return any(
            "javascriptDialogOpening" in each["message"] for each in self.browser.get_log("performance")
        )


@pytest.fixture
def page(browser, heap, tmp_path):
    write_sorted(tmp_path / "sorted", heap, {"model": "my model"})
    reviewer = Reviewer(browser, tmp_path)
    reviewer.open()
    return reviewer


def corrections(manifest):
    with manifest.open(newline="", encoding="utf-8") as file:
        return {row["path"]: row["domain"] for row in csv.DictReader(file) if row["sorted_by"] == "user"}


def test_a_review_resumes_and_its_saved_file_is_unlearned(page, heap, deep_model, tmp_path):
    page.press("ffff")
    assert len(corrections(page.save())) == 4
    assert "--model 'my model' --out RUN" in page.find("#saving").text
    page.browser.refresh()
    page.find("[value=forget]", 4).click()
    closed = page.browser.current_window_handle
    page.browser.switch_to.new_window()
    new = page.browser.current_window_handle
    page.browser.switch_to.window(closed)
    page.browser.close()
    page.browser.switch_to.window(new)
    page = Reviewer(page.browser, tmp_path)
    page.open()
    assert "Resumed with 5 corrections" in page.find("#message").text
    saved, five = page.save(), [each.picture.location for each in heap.samples[:5]]
    assert corrections(saved) == dict.fromkeys(five, "forget")
    run = ovdu.unlearn(saved, model=deep_model, out=tmp_path / "run")
    assert all(each.forgotten for file in five for each in ovdu.scan(run, Path(file).parent).pictures)


def test_a_saved_manifest_is_loaded_elsewhere_as_a_spreadsheet_left_it(page, heap, tmp_path):
    page.press("ff")
    with page.save().open(newline="", encoding="utf-8") as file:
        rows = [["note", *row] for row in csv.reader(file)]
    rows[3][2] = "Unsure"
    with (sheet := tmp_path / "sheet.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["My review"], *rows])
    write_sorted(tmp_path / "elsewhere", heap, {})
    page.open("elsewhere")
    page.find("[value=forget]", 4).click()
    assert page.moved == 1
    for old, new, problem in (
        (b";ink;", b";neon;", "other words"),
        (b"Unsure", b"keep", "row 4 has the pile"),
    ):
        (wrong := tmp_path / f"{new.decode()}.csv").write_bytes(sheet.read_bytes().replace(old, new))
        assert problem in page.load(wrong)
    assert "Added 3 corrections" in page.load(sheet)
    assert list(corrections(page.save()).values()) == ["forget", "forget", "unsure", "forget"]


def test_a_download_that_fails_is_not_taken_for_saved(page):
    assert not page.is_warned_on_leaving
    page.browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "deny"})
    page.press("fs")
    assert page.is_warned_on_leaving
    page.press("s")
    page.find("#arrived").click()
    assert not page.is_warned_on_leaving
    assert not page.find("#unkept").is_displayed()
    page.run("Storage.prototype.setItem = () => { throw new Error('full'); }")
    page.press("u")
    assert page.find("#unkept").is_displayed()
    assert page.is_warned_on_leaving


def test_looking_enlarges_the_file_itself_and_changes_nothing(page):
    assert page.wait(lambda: page.find("img", 0).get_property("naturalWidth")) == 32
    page.find("img", 0).click()
    large = page.find("dialog img")
    page.wait(lambda: large.get_property("naturalWidth"))
    assert large.get_property("src").startswith("file:")
    assert large.size["height"] > 3 * page.find("img", 0).size["height"]
    page.press(Keys.ESCAPE)
    assert not large.is_displayed()
    assert (page.moved, page.is_warned_on_leaving) == (0, False)


def test_many_are_moved_and_undone_in_one_step_and_moving_back_unpins(page):
    page.find("input", 1).click()
    ActionChains(page.browser).key_down(Keys.SHIFT).click(page.find("input", 4)).key_up(Keys.SHIFT).perform()
    page.find("#move-ticked [value=forget]").click()
    assert page.moved == 4
    page.find("#tick-shown").click()
    page.press("u")
    assert page.moved == 120
    page.press("z", Keys.CONTROL)
    assert page.moved == 4
    page.find("#undo").click()
    assert page.moved == 0
    for card in (0, 2):  # as a thumb does it
        page.find("input", card).click()
    page.find("#tick-range").click()
    page.press("f")
    page.find("[value=retain]", 1).click()
    assert len(corrections(page.save())) == 2


def test_a_key_moves_only_a_picture_that_is_in_sight(page):
    page.run("scrollTo(0, 1500)")
    page.press("u")
    assert page.moved == 0
    page.press("u")
    assert (
        0
        < page.run("return document.querySelector('figure[data-pile=unsure]').getBoundingClientRect().bottom")
        < 768
    )


@pytest.mark.parametrize("width", [390, 1366])
def test_it_fits_the_screen_and_a_thumb_and_can_be_read(page, width):
    page.resize(width)
    page.press("ufas")
    assert page.run("return document.documentElement.scrollWidth") <= width
    buttons = page.run(
        """return [...document.querySelectorAll("button, label, #page")]
        .filter(each => each.offsetWidth).map(each => {
          const {color, backgroundColor} = getComputedStyle(each);
          return [Math.min(each.offsetWidth, each.offsetHeight), color, backgroundColor];
        })"""
    )
    assert min(size for size, _, _ in buttons) >= 44
    for _, *colours in buttons:
        dark, light = sorted(map(luminance, colours))
        assert (light + 0.05) / (dark + 0.05) >= 4.5, colours


def luminance(colour):
    """As WCAG defines it. Behind what is transparent, the page is white."""
    *channels, alpha = [*map(float, re.findall(r"[\d.]+", colour)), 1][:4]
    linear = [((each / 255 + 0.055) / 1.055) ** 2.4 for each in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] if alpha else 1


def test_fifty_thousand_pictures_open_within_seconds(page, heap, tmp_path, monkeypatch):
    first = heap.samples[0]
    thumbnail = review_page._thumbnail(first, 64)
    monkeypatch.setattr(review_page, "_thumbnail", lambda sample, side: thumbnail)
    many = (replace(first, picture=loose_picture(tmp_path / f"{number}.png")) for number in range(50_000))
    write_sorted(tmp_path / "many", Heap(dict.fromkeys(many, Place("retain", -1.0)), WORDS), {})
    started = time.monotonic()
    page.open("many")
    page.press("af")
    assert (page.moved, page.find("#show-all b").text) == (120, "50,000")
    assert time.monotonic() - started < 20
