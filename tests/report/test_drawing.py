import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import pytest

from ovdu.report.drawing import drawing, inline_svg
from tests.report.made_up import AWKWARD_NAMES


def draw(title="title"):
    with drawing(20, 2) as figure:
        plot = figure.subplots()
        plot.plot([1, 3, 2], "o-")
        plot.set_title(title)
        return inline_svg(figure, title)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_names_stay_text(name):
    svg = ElementTree.fromstring(str(draw(name)).replace("xlink:", ""))
    assert svg.get("aria-label") == name
    assert name in [text.text for text in svg.iter("text")]


def test_a_figure_neither_depends_on_nor_changes_the_users_settings():
    expected = draw()
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}), ThreadPoolExecutor(3) as pool:
        settings = matplotlib.rcParams.copy()
        assert set(pool.map(draw, ["title"] * 4)) == {expected}
        assert matplotlib.rcParams.copy() == settings


def test_pyplot_is_not_imported():
    script = (
        "import sys; from ovdu.report.drawing import drawing, inline_svg\n"
        "with drawing(2, 2) as figure: figure.subplots(); inline_svg(figure, '')\n"
        "sys.exit('matplotlib.pyplot' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
