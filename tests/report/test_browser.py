"""The report in a real Chromium."""

import shutil
from pathlib import Path

import pytest

from tacticopt.cli.reporting import instructions_for
from tacticopt.core.text import printable
from tacticopt.report.html.page import render
from tacticopt.report.html.subjects import NightRow, NightSubject, ReportSubject
from tacticopt.store.documents import write_document
from tacticopt.store.entry import RECORD_FILE, Entry
from tacticopt.store.store import Store
from tests.conftest import skip_outside_ci
from tests.report.records import HOSTILE, VERSIONS, full_record

pytestmark = pytest.mark.xdist_group("browser")

MEASURES = Path(__file__).with_name("measures.js").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        skip_outside_ci("needs Playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_outside_ci("needs Chromium")
    with sync_playwright() as playwright:
        # No name resolves, so not even a report with a defect could reach a host.
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """An entry's, and a night's in which every name is hostile."""
    folder = tmp_path_factory.mktemp("reports")

    def subject(odd):
        entry = Entry(folder, full_record(odd))
        write_document(folder / RECORD_FILE, entry.record)
        instructions = instructions_for(Store(folder), entry, str(folder))
        return ReportSubject(f"net{odd}", entry, instructions, {"net": VERSIONS})

    rows = [NightRow(HOSTILE, HOSTILE, "promoted", "0.8 ms", HOSTILE, subject(HOSTILE))]
    rows += [NightRow("b", "", status, "", "Why.", None, HOSTILE) for status in ("stale", "held")]
    night = NightSubject("1 promoted", "2026-01-03T02:00:00", "9s", HOSTILE, False, tuple(rows))
    for name, each in (("entry", subject("")), ("night", night)):
        (folder / f"{name}.html").write_text(render(each), encoding="utf-8")
    return folder


@pytest.fixture
def visit(browser, reports):
    """Opens a report. By the test's end it must have asked for nothing and logged nothing."""
    visits = []

    def visit(name, scheme="light", width=1100, **options):
        size, url = {"width": width, "height": 800}, (reports / f"{name}.html").as_uri()
        page, events = browser.new_page(color_scheme=scheme, viewport=size, **options), []
        page.on("request", lambda request: events.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(str(what)))
        page.goto(url)
        visits.append((page, events, url))
        return page

    yield visit
    for page, events, url in visits:
        page.close()
        assert events == [url]


@pytest.mark.parametrize("name", ["entry", "night"])
@pytest.mark.parametrize(
    ("scheme", "width"), [("light", 1100), ("dark", 900), ("light", 360), ("dark", 360)]
)
def test_it_is_readable(visit, name, scheme, width):
    found = visit(name, scheme, width).evaluate(MEASURES)
    assert found.pop("checked") > 20
    assert (found.pop("paper") < 0.1) == (scheme == "dark")
    assert found == {"overflow": 0, "faint": [], "cut": [], "tiny": []}


def test_the_measures_notice_a_spoilt_page(visit):
    page = visit("entry", "dark", 360)
    page.add_style_tag(content="svg { --ink: #222; font-size: 40px } pre { width: 500px }")
    found = page.evaluate(MEASURES)
    assert all(found[fault] for fault in ("overflow", "faint", "cut"))


def test_hostile_names_stay_inert_even_without_the_content_policy(visit):
    page = visit("night", bypass_csp=True)
    assert page.evaluate("window.hit") is None
    assert page.locator("script, img").count() == 0
    assert page.locator("td a").first.text_content() == printable(HOSTILE)


def test_the_overview_leads_to_a_models_sections(visit):
    page = visit("night")
    page.locator("td a").first.click()
    page.get_by_role("link", name="Layers").click()
    assert page.locator("section:target h3").text_content() == "Which layers take the time"


def test_a_command_is_copied_whole(visit):
    page = visit("entry", width=360)
    page.locator("pre", has_text="tacticopt search").select_text()
    copied = page.evaluate("getSelection().toString()").strip()
    assert copied.startswith("tacticopt search models/net.onnx --min-shapes x:1x16 --opt-shapes")
    assert copied.endswith("--backend tensorrt --seed 7 --budget 10m")
    assert "\n" not in copied
