"""What a person can do to a review page, and see on it."""

import re
import time

from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait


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
        self.run("document.getElementById('message').textContent = ''")
        self.find("#file").send_keys(str(path))
        self.wait(lambda: path.name in self.find("#message").text)
        return self.find("#message").text

    def choose(self, pile, style):
        self.find(f"#styles [data-pile={pile}] [value='{style}']").click()

    @property
    def styles(self):
        return self.run(
            """return Object.fromEntries([...document.querySelectorAll("#styles section")].map(pile => [
              pile.dataset.pile, [...pile.querySelectorAll("button")].map(each => each.innerText.split("\\n"))
            ]))"""
        )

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
