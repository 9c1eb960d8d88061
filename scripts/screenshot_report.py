"""Write a report, and take pictures of it: light, dark and narrow. Needs Chromium on PATH.

Usage: python scripts/screenshot_report.py FOLDER [ARGUMENTS OF tacticopt report ...]
"""

import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

VIEWS = {"light": ("light", 1100), "dark": ("dark", 1100), "narrow": ("light", 360)}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not (chromium := shutil.which("chromium")):
        sys.exit(__doc__)
    report = Path(sys.argv[1]).absolute() / "report.html"
    report.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "tacticopt", "report", *sys.argv[2:], "--output", report]
    if status := subprocess.call(command):
        sys.exit(status)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        for name, (scheme, width) in VIEWS.items():
            page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
            page.goto(report.as_uri())
            page.screenshot(path=report.with_name(f"{name}.png"), full_page=True)
