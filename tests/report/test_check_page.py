"""What the owner of a failed check and the reader of a printed report see, in Chromium."""

import base64
import os
import re
import shlex
import shutil
import subprocess

import pytest
from selenium.webdriver.common.by import By

import ovdu

LONG = "a very long name of a file that a customer sent in with the third complaint of the week"


def printed(browser, folder):
    if not shutil.which("pdftotext"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no pdftotext on PATH.")
    (pdf := folder / "page.pdf").write_bytes(base64.b64decode(browser.print_page()))
    text = subprocess.run(["pdftotext", "-raw", pdf, "-"], capture_output=True, check=True, text=True).stdout
    return squeezed(text)


def squeezed(text):
    return re.sub(r"\s", "", text)


def visit(browser, path, width=1366):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get(path.as_uri())


def text(browser, selector):
    return [each.text for each in browser.find_elements(By.CSS_SELECTOR, selector)]


@pytest.fixture(scope="module")
def failed(gate_run, data, tmp_path_factory):
    """Of two sets of one name, one has 32 wrong pictures in two subfolders, and one an unreadable file."""
    root = tmp_path_factory.mktemp("failed")
    run, eu, us = shutil.copytree(gate_run.folder, root / "run"), root / "eu/reported", root / "us/reported"
    for label in ("bars", "dots"):
        shutil.copytree(data / "neon" / label, eu / label)
    (eu / "bars" / "000.png").rename(eu / "bars" / f"{LONG}.png")
    shutil.copytree(data / "ink" / "bars", us / "march")
    (us / "march" / "torn.png").write_bytes(b"no picture")
    ovdu.audit_model(run)
    result = ovdu.check(run, must_forget=[eu, us], must_keep=data / "sand")
    return ovdu.open_run(run), result, [path.relative_to(eu).as_posix() for path in eu.rglob("*.png")]


@pytest.mark.parametrize("width", [390, 1366])
def test_every_set_and_every_wrong_file_has_its_whole_name(browser, failed, width):
    _, result, wrong = failed
    visit(browser, result.page, width)
    assert text(browser, ".set h3")[:2] == ["FAIL eu/reported to forget", "FAIL us/reported to forget"]
    assert sorted(text(browser, ".set:first-child :is(figcaption, li)")) == sorted(wrong)
    unreadable = text(browser, ".set")[1]
    assert "1 cannot be read, which fails the set" in unreadable
    assert "march/torn.png" in unreadable
    boxes = "[...document.querySelectorAll('html, figcaption, li, pre')]"
    assert browser.execute_script(f"return {boxes}.filter(e => e.scrollWidth > e.clientWidth)") == []


def test_the_page_prints_its_files_and_its_commands(browser, failed, tmp_path):
    _, result, wrong = failed
    visit(browser, result.page)
    paper = printed(browser, tmp_path)
    assert all(squeezed(each) in paper for each in (*wrong, *result.commands, "Serving answers: no."))


def test_the_commands_on_the_page_mend_the_check(browser, cli, gate_run, data, tmp_path):
    run = shutil.copytree(gate_run.folder, tmp_path / "my run")
    sides = {"must_forget": [data / "ink" / "bars", data / "neon/bars/000.png"], "must_keep": data / "sand"}
    visit(browser, ovdu.check(run, **sides).page)
    assert [cli(*shlex.split(each)[1:]).exit_code for each in text(browser, "#cure pre")] == [0, 0]
    visit(browser, tmp_path / "my run-amended" / "check.html")
    assert (text(browser, "h1"), text(browser, "#cure")) == (["The check passed"], [])


def test_the_printed_report_is_a_whole_record_even_when_folded(browser, failed, tmp_path):
    run = failed[0]
    visit(browser, run.folder / "report.html")
    assert text(browser, ".answer h2") == ["Not as it stands"]
    rows = text(browser, "details tr, #evidence td")
    for summary in browser.find_elements(By.CSS_SELECTOR, "details[open] summary"):
        summary.click()
    assert not browser.find_elements(By.CSS_SELECTOR, "details[open]")
    paper = printed(browser, tmp_path)
    assert len(text(browser, "#audit summary")) == 8 < len(rows)
    facts = run.checkpoint.sha256, run.date, "Run run", "false_alarm_percent", *run.answer.text.splitlines()
    assert [each for each in (*facts, *rows) if squeezed(each) not in paper] == []
