"""The project's pages."""

from tests.conftest import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
PAGES += [ROOT / "benchmarks/README.md", ROOT / "engines/README.md"]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}
