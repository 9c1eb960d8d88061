"""Names from a model stay text wherever they are written."""

import subprocess
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

from tacticopt.core.text import printable
from tacticopt.data.shapes.grammar import parse_shapes
from tests import cases
from tests.cases import node, value
from tests.conftest import run_python, skip_outside_ci
from tests.report.pages import Page

INPUT = '../in:0 é$(touch x)"[red]\x1b[2J'
OUTPUT = "<b>&|out\\\x07]]>[/]\u202e名"
FILE = "-[bold] $x & <é>\x1b[1m.onnx"
CPU = ("--backend", "cpu")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    proto = cases.model(
        [node("MatMul", [INPUT, "w"], f"{OUTPUT}1"), node("Tanh", [f"{OUTPUT}1"], OUTPUT)],
        [value(INPUT, ["batch", 16])],
        [value(OUTPUT, ["batch", 16])],
        [cases.weight(np.random.default_rng(0), "w", (16, 16))],
    )
    onnx.save(proto, folder / FILE)

    def run(*words, **options):
        locks = str(folder / "locks")
        done = run_python(
            "-m", "tacticopt", *words, cwd=folder, TACTICOPT_LOCK_DIR=locks, **options
        )
        said = done.stdout + done.stderr
        assert all(line.isprintable() for line in said.split("\n")), ascii(said)
        return done

    run.folder = folder
    run.search = run(
        "search", f"./{FILE}", "--shapes", f"{INPUT}:2x16", "--trials", 1, *CPU, "--name", "odd"
    )
    return run


pytestmark = pytest.mark.xdist_group("odd names")


def test_in_the_terminal_and_in_paths(run):
    assert "[red]\\x1b[2J 2x16" in run.search.stdout
    assert "[/]\\u202e名" in run("profile", "odd", status=None).stdout
    assert "bold-x-1m-" in run("list").stdout
    assert "\\u540d" in run("show", "odd", PYTHONIOENCODING="ascii").stdout
    assert "[red]" in run("bench", "odd", "--shapes", "in:1", status=2).stderr
    assert {path.name for path in run.folder.iterdir()} >= {FILE, "engines"}
    assert all(str(path).isascii() for path in (run.folder / "engines").rglob("*"))


def test_in_tritons_configuration(run):
    try:
        from tritonclient.grpc import model_config_pb2
    except ImportError:
        skip_outside_ci("needs tritonclient")
    run("export", "odd", "--format", "triton", "--output", "repository")
    text = (run.folder / "repository/odd/config.pbtxt").read_text()
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    assert (config.input[0].name, config.output[0].name) == (INPUT, OUTPUT)


def test_in_a_nights_reports(run):
    path = FILE.replace("\x1b", "\\u001b")
    lines = ["[[models]]", f'path = "{path}"', 'name = "n"', 'gates = "nothing=l2"']
    (run.folder / "tacticopt.toml").write_text("\n".join(lines), encoding="utf-8")
    run("rebuild", *CPU, "--reports", "reports", status=2)
    error = ElementTree.parse(run.folder / "reports/junit.xml").find(".//error")
    assert "<b>&|out\\\\x07]]>" in error.text
    row = (run.folder / "reports/summary.md").read_text(encoding="utf-8").splitlines()[-1]
    assert r"\<b\>\&\|out" in row


def test_in_the_html_report(run):
    page = Page((run.folder / run("report", "odd", "--json").json["report"]).read_text("utf-8"))
    assert all(printable(name) in page.text for name in (FILE, INPUT, OUTPUT))
    assert printable(OUTPUT) in page.sections["layers"]
    assert page.source.replace("\n", "").isprintable()
    assert "<b>&" not in page.source
    assert "é" not in page.tags


def test_in_a_printed_command(run):
    changed = run.folder / "new" / FILE
    changed.parent.mkdir()
    changed.write_bytes((run.folder / FILE).read_bytes() + b"\x32\x01a")
    line = run("path", changed, status=1).stderr.partition("Run: ")[2]
    script = f"tacticopt() {{ printf '%s\\0' \"$@\"; }}; {line}"
    words = subprocess.run(
        ["bash", "-c", script], capture_output=True, encoding="utf-8"
    ).stdout.split("\0")
    # Everything comes through the shell but the control character, which was spelled out.
    words = [word.replace("\\x1b", "\x1b") for word in words]
    assert words[:3] == ["search", str(changed), "--shapes"]
    assert parse_shapes(words[3]) == {INPUT: (2, 16)}
