"""Chromium, and the questions that the tests ask of a page."""

import contextlib
import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,1800"
)


@contextlib.contextmanager
def chromium():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if binary is None or driver is None:
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    # Chromium refuses to start as root with its sandbox.
    for flag in FLAGS.split() + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, path):
        self.browser, self.url = browser, path.as_uri()
        browser.get("about:blank")
        browser.get_log("performance")
        browser.get(self.url)
        self.wait_for("document.body.classList.contains('drawn')")
        assert self.texts("#failure") == [""]

    def ask(self, expression, *arguments):
        return self.browser.execute_script(f"return {expression}", *arguments)

    def wait_for(self, expression):
        WebDriverWait(self.browser, 120, 0.05).until(lambda _: self.ask(expression))

    def click(self, selector):
        self.browser.find_element(By.CSS_SELECTOR, selector).click()

    def texts(self, selector):
        found = self.ask("[...document.querySelectorAll(arguments[0])].map((item) => item.textContent)", selector)
        return [" ".join(text.split()) for text in found]

    def column(self, table, title):
        return self.texts(f"{table} td:nth-child({self.texts(f'{table} th').index(title) + 1})")

    def chart(self, metric):
        """An expression for its element."""
        return f"document.querySelectorAll('figure .chart')[{self.texts('figcaption b').index(metric)}]"

    def traces(self, metric, name):
        """The points that Plotly holds, for each run."""
        found = self.ask(f"{self.chart(metric)}.data.filter((trace) => trace.name === arguments[0])", name)
        return [list(zip(trace["x"], trace["y"], strict=True)) for trace in found]

    def marks(self, metric, kind):
        return [x for trace in self.traces(metric, kind) for x, _ in trace]

    def tooltips(self, chart):
        """What Plotly shows at the first and the last point of each trace."""
        script = f"""
            const chart = {chart}, texts = [];
            chart.data.forEach((trace, curveNumber) => new Set([0, trace.x.length - 1]).forEach((pointNumber) => {{
                if (trace.hoverinfo === "skip") return;
                Plotly.Fx.unhover(chart);
                Plotly.Fx.hover(chart, [{{curveNumber, pointNumber}}], trace.yaxis ? "xy2" : "xy");
                texts.push(chart.querySelector(".hoverlayer").textContent);
            }}));
            return texts;
        """
        return self.browser.execute_script(script)

    def assert_quiet(self):
        """No error, nothing that the page's policy had to block, and no request."""
        assert self.browser.get_log("browser") == []
        events = [json.loads(entry["message"])["message"] for entry in self.browser.get_log("performance")]
        urls = {item["params"]["request"]["url"] for item in events if item["method"] == "Network.requestWillBeSent"}
        assert {url for url in urls if not url.startswith("data:")} == {self.url}
