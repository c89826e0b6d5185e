import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.report.made_up import AWKWARD_NAMES, audit, comparison, own_test, page

PAGES = ("awkward", "7 classes", "50 classes", "345 classes", "no classes")
WIDTHS = (360, 1200)
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files"
)
# The pages run no script, so one that frames them does the measuring.
_INSPECTOR = """<script>
const inspect = ({contentDocument: page, contentWindow: view}) => {
  const all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(folded => folded.open = true);
  return {
    requests: view.performance.getEntriesByType("resource").map(entry => entry.name),
    addresses: all("*").flatMap(element => [...element.attributes])
      .filter(attribute => /(src|href)$/.test(attribute.name)).map(attribute => attribute.value),
    active: all("script, [onerror]").length,
    picture_widths: all("img").map(picture => picture.naturalWidth),
    class_names: all(".names span").map(name => name.textContent),
    cell_widths: all(".heat td").map(cell => cell.getBoundingClientRect().width),
    listed: all(".cells tr:has(td)").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    answer_ends: page.querySelector("#answer").getBoundingClientRect().bottom,
    heading: page.querySelector("h1").textContent,
  };
};
onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(frame => [frame.title, inspect(frame)]);
  document.querySelector("output").textContent = JSON.stringify(Object.fromEntries(found));
};
</script><output></output>"""


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no Chromium on PATH.")
    sandbox = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []

    def visit(path, action):
        profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
        command = [program, *_FLAGS.split(), *sandbox, profile, action, path.as_uri()]
        return subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()

    return visit


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    awkward = comparison(AWKWARD_NAMES, AWKWARD_NAMES)
    name = AWKWARD_NAMES[1] + AWKWARD_NAMES[-1]
    pages = {
        "awkward": page(
            awkward,
            audit(awkward, name=name),
            method=name,
            warnings=AWKWARD_NAMES,
            diagnostics={"curves": {name: [1, 2]}, "mask_density_by_layer": {name: 1}, name: name},
        ),
        "no classes": page(
            comparison(classes=()),
            evidence=[own_test("A long answer. " * 12)],
        ),
    }
    for count in (7, 50, 345):
        pages[f"{count} classes"] = page(comparison(tuple(f"class {n}" for n in range(count)), per_cell=1))
    folder = tmp_path_factory.mktemp("pages")
    for title, content in pages.items():
        (folder / f"{title}.html").write_text(content, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def seen(chromium, folder):
    frames = "".join(
        f'<iframe title="{title} at {width}" src="{title}.html" width="{width}"></iframe>'
        for title in PAGES
        for width in WIDTHS
    )
    (folder / "inspector.html").write_text(_INSPECTOR + frames)
    document = chromium(folder / "inspector.html", "--dump-dom")
    return json.loads(html.unescape(re.findall(r"<output>(.*)</output>", document)[0]))


@pytest.mark.parametrize("title", PAGES)
def test_the_page_needs_nothing_but_itself(seen, title):
    found = seen[f"{title} at 1200"]
    assert found["requests"] == []
    assert {address[:5] for address in found["addresses"] if address[0] != "#"} == {"data:"}
    assert set(found["picture_widths"]) == {32, 40}


def test_the_answer_is_on_a_phones_first_screen(seen):
    assert seen["no classes at 360"]["answer_ends"] < 700


def test_names_stay_text(seen):
    found = seen["awkward at 1200"]
    assert found["active"] == 0
    assert found["heading"] == f"Forgetting {AWKWARD_NAMES[0]}"
    assert found["class_names"] == [*AWKWARD_NAMES] * 2


def test_no_page_is_wider_than_its_screen(seen):
    assert {title: found["overflow"] for title, found in seen.items()} == dict.fromkeys(seen, 0)


@pytest.mark.parametrize(("classes", "narrowest", "listed"), [(7, 40, 0), (50, 14, 50), (345, 2, 345)])
def test_every_class_has_room_in_the_heat_map_and_its_figures_somewhere(seen, classes, narrowest, listed):
    found = seen[f"{classes} classes at 1200"]
    assert len(found["cell_widths"]) == 2 * 3 * classes
    assert min(found["cell_widths"]) >= narrowest
    assert found["listed"] == listed
    assert min(seen[f"{classes} classes at 360"]["cell_widths"]) > 0


def test_it_prints(chromium, folder):
    chromium(folder / "7 classes.html", f"--print-to-pdf={folder / 'page.pdf'}")
    printed = (folder / "page.pdf").read_bytes()
    assert 1 <= len(re.findall(rb"/Type /Page\b", printed)) <= 3
    assert printed.count(b"/Subtype /Image") >= 8
