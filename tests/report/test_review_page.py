"""A reviewer's steps, in Chromium."""

import base64
import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys

import ovdu
from ovdu.commands.sort import write_sorted
from ovdu.data.pictures import loose_picture, verify
from ovdu.domain.sorting import PseudoLabel, SortedPictures, label_for_score
from ovdu.domain.vocabulary import Words
from ovdu.report import review_page
from tests.report.reviewer import Reviewer

WORDS = Words(describe=("ink",))
AWKWARD_STYLE = "=<b>pen</b>, with a name that is far too long for any button on a phone"


@pytest.fixture(scope="module")
def sorted_pictures(data, tmp_path_factory):
    """First come five inks that the words got wrong, the first of them with an awkward name."""
    files = sorted(data.rglob("*.png"))
    files[0] = Path(shutil.copy(files[0], tmp_path_factory.mktemp("sorted_pictures") / 'a "b",\n#<i>é.png'))
    scores = [-0.3 if place < 5 else 1.0 if "ink" in file.parts else -1.0 for place, file in enumerate(files)]
    styles = [file.parts[-3] if place else AWKWARD_STYLE for place, file in enumerate(files)]
    places = (
        PseudoLabel(label_for_score(score), score, style=style)
        for score, style in zip(scores, styles, strict=True)
    )
    return SortedPictures(dict(zip(verify(map(loose_picture, files))[0], places, strict=True)), WORDS)


@pytest.fixture
def page(browser, sorted_pictures, tmp_path):
    write_sorted(tmp_path / "sorted", sorted_pictures, {"model": "my  model"})
    reviewer = Reviewer(browser, tmp_path)
    reviewer.open()
    return reviewer


def corrections(manifest):
    with manifest.open(newline="", encoding="utf-8") as file:
        return {row["path"]: row["domain"] for row in csv.DictReader(file) if row["sorted_by"] == "user"}


@pytest.mark.usefixtures("few_built_in_pictures")
def test_a_review_resumes_and_its_saved_file_is_unlearned(page, sorted_pictures, deep_model, tmp_path):
    page.press("ffff")
    assert len(corrections(page.save())) == 4
    assert "--model 'my  model' --out RUN" in page.find("#saving").text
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
    saved, five = page.save(), [each.picture.location for each in sorted_pictures.samples[:5]]
    assert corrections(saved) == dict.fromkeys(five, "forget")
    run = ovdu.unlearn(saved, model=deep_model, out=tmp_path / "run")
    assert all(each.forgotten for file in five for each in ovdu.scan(run, Path(file).parent).pictures)


def test_a_saved_manifest_is_loaded_elsewhere_as_a_spreadsheet_left_it(page, sorted_pictures, tmp_path):
    page.press("ff")
    with page.save().open(newline="", encoding="utf-8") as file:
        rows = [["note", *row] for row in csv.reader(file)]
    rows[3][2] = "Unsure"
    with (sheet := tmp_path / "sheet.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["My review"], *rows])
    write_sorted(tmp_path / "elsewhere", sorted_pictures, {})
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
    page.choose("retain", AWKWARD_STYLE)
    assert page.run("return document.documentElement.scrollWidth") <= width
    assert page.run("return isInSight(document.querySelector('#cards figure'))")
    page.find("#show-all").click()
    page.press("aufas")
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


def test_fifty_thousand_pictures_are_shown_by_the_page_and_moved_and_undone_as_one_style(
    page, sorted_pictures, tmp_path, monkeypatch
):
    first = sorted_pictures.samples[0]
    thumbnail = review_page.thumbnail(review_page.load(first), 64, "webp", quality=50)
    monkeypatch.setattr(review_page, "load", lambda sample: None)
    monkeypatch.setattr(review_page, "thumbnail", lambda *_, **__: thumbnail)
    many = (
        replace(first, picture=loose_picture(tmp_path / f"{number}.png"), sha256=str(number))
        for number in range(50_000)
    )
    write_sorted(
        tmp_path / "many",
        SortedPictures(dict.fromkeys(many, PseudoLabel("retain", -1.0, style="map")), WORDS),
        {},
    )
    page.open("many")
    page.press("af")
    assert (page.moved, page.find("#show-all b").text) == (120, "50,000")
    page.choose("retain", "map")
    page.find("#move-style [value=unsure]").click()
    assert not page.find("#unkept").is_displayed()
    page.browser.refresh()
    assert page.find("#show-moved b").text == "50,000"
    page.find("#undo").click()
    assert page.moved == 120


def test_one_step_moves_a_piles_whole_style_and_one_undo_takes_it_back(page, sorted_pictures):
    before = page.styles
    assert before == {
        "forget": [["ink", "59"]],
        "unsure": [],
        "retain": [["neon", "64"], ["sand", "64"], ["ink", "4"], [AWKWARD_STYLE, "1"]],
    }
    page.choose("retain", "neon")
    assert (page.moved, len(page.browser.find_elements("css selector", "#cards figure"))) == (0, 64)
    page.find("[value=unsure]", 0).click()
    assert page.find("#style-count").text == "63 neon"
    page.find("#move-style [value=forget]").click()
    assert page.styles["forget"] == [["neon", "63"], ["ink", "59"]]
    neon = [each.picture.location for each, place in sorted_pictures.labels.items() if place.style == "neon"]
    assert corrections(page.save()) == dict.fromkeys(neon, "forget") | {neon[0]: "unsure"}
    page.find("#undo").click()
    assert page.moved == 1
    page.find("#undo").click()
    assert page.styles == before


def test_a_sort_that_names_no_style_shows_none(page, sorted_pictures, tmp_path):
    places = {each: replace(place, style="") for each, place in sorted_pictures.labels.items()}
    write_sorted(tmp_path / "unnamed", SortedPictures(places, WORDS), {})
    page.open("unnamed")
    page.press("f")
    assert (page.moved, page.find("#styles").is_displayed()) == (1, False)


def test_undo_outlives_a_reload_and_a_new_sort(page, sorted_pictures, tmp_path):
    page.press("ff")
    page.find("[value=unsure]", 0).click()
    page.browser.refresh()
    page.find("#undo").click()
    assert list(corrections(page.save()).values()) == ["forget", "forget"]
    first, second = sorted_pictures.samples[:2]
    places = {each: place for each, place in sorted_pictures.labels.items() if each != second}
    write_sorted(
        tmp_path / "sorted", SortedPictures(places | {first: PseudoLabel("unsure", -0.1)}, WORDS), {}
    )
    page.browser.refresh()
    page.press("z", Keys.CONTROL)
    assert (page.moved, page.find("#show-unsure b").text) == (0, "1")
    assert not page.find("#undo").is_enabled()


def test_two_tabs_share_their_moves_and_their_undo(page):
    page.press("f")
    first = page.browser.current_window_handle
    page.browser.switch_to.new_window()
    page.resize(1366)
    page.open()
    page.find("[value=unsure]", 1).click()
    page.browser.close()
    page.browser.switch_to.window(first)
    page.wait(lambda: page.moved == 2)
    page.find("#undo").click()
    assert list(corrections(page.save()).values()) == ["forget"]


def test_loading_keeps_newer_moves_and_counts_what_it_changed(page):
    page.press("fffff")
    saved = page.save()
    page.press("zz", Keys.CONTROL)
    page.find("[value=unsure]", 0).click()
    page.find("[value=retain]", 1).click()  # back to where the sort put it
    assert page.load(saved) == (
        f"Added 2 corrections from {saved.name}. The page already had 1. "
        "It differs on 2 pictures that you moved here, and your moves were kept."
    )
    assert list(corrections(page.save()).values()) == ["unsure", "forget", "forget", "forget"]
    page.find("#arrived").click()
    assert page.load(saved).startswith("Added 0 corrections")
    assert not page.is_warned_on_leaving
    page.load(saved)
    page.find("#overrule").click()
    assert corrections(page.save()) == corrections(saved)
    page.find("#undo").click()
    assert page.moved == 4


def test_the_piles_of_an_earlier_sort_are_not_loaded_as_corrections(page, sorted_pictures, tmp_path):
    first, second = sorted_pictures.samples[:2]
    places = {first: PseudoLabel("forget", 0.1), second: PseudoLabel("forget", -0.3, "user")}
    write_sorted(tmp_path / "earlier", SortedPictures(sorted_pictures.labels | places, WORDS), {})
    assert "Added 1 correction " in page.load(tmp_path / "earlier/manifest.csv")
    assert corrections(page.save()) == {second.picture.location: "forget"}


def test_exact_copies_move_together(page, sorted_pictures, tmp_path):
    first = sorted_pictures.samples[0]
    copy = replace(first, picture=loose_picture(tmp_path / "copy.png"))
    both = first.picture.location, copy.picture.location
    write_sorted(
        tmp_path / "copies",
        SortedPictures(sorted_pictures.labels | {copy: PseudoLabel("retain", -2.0)}, WORDS),
        {},
    )
    page.open("copies")
    page.press("f")
    assert page.find("#message").text == "Moved 2 pictures to forget, counting 1 exact copy."
    saved = page.save()
    assert corrections(saved) == dict.fromkeys(both, "forget")
    page.find("#undo").click()
    assert page.moved == 0
    saved.write_bytes(saved.read_bytes().replace(b"copy.png,forget", b"copy.png,retain"))
    assert "both to forget and to retain" in page.load(saved)
    assert page.moved == 0


def test_a_key_moves_no_picture_on_another_page(page, sorted_pictures):
    page.press(" n")
    assert page.find("#elsewhere").text == "1 of these on other pages"
    page.press("u")
    page.press(" u")
    on_the_second_page = [each.picture.location for each in sorted_pictures.most_doubtful_first()[120:122]]
    assert corrections(page.save()) == dict.fromkeys(on_the_second_page, "unsure")
    page.find("#move-ticked [value=unsure]").click()
    assert page.moved == 3


def test_a_held_key_moves_one_picture(page):
    for is_repeat in (False, True, True):
        key = {"type": "keyDown", "key": "f", "autoRepeat": is_repeat}
        page.browser.execute_cdp_cmd("Input.dispatchKeyEvent", key)
    assert page.moved == 1


def test_a_printed_page_has_the_styles_and_no_bar_over_the_pictures(page):
    assert base64.b64decode(page.browser.print_page()).startswith(b"%PDF")
    page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    shown = page.find("#styles").is_displayed(), page.find("#bar").is_displayed()
    page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    assert shown == (True, False)
