"""From a manifest to a serving store and back, through the real commands on the CPU."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tacticopt.gpu.presence import has_nvidia_gpu
from tests import cases

# Times on a shared processor must not decide a test.
MANIFEST = '[[models]]\npath = "net.onnx"\ntrials = 1\nmax_slowdown = "100000%"\n'
CPU = ("--backend", "cpu")


@pytest.mark.slow
def test_two_nights_an_export_an_import_and_a_rollback(tacticopt, tmp_path):
    def train(seed):
        onnx.save(cases.plain(np.random.default_rng(seed)), tmp_path / "net.onnx")

    def answers(path):
        return onnxruntime.InferenceSession(str(path)).run(None, {"x": np.ones((4, 16), "f")})[0]

    (tmp_path / "tacticopt.toml").write_text(MANIFEST)
    train(0)
    first = answers(tmp_path / "net.onnx")
    assert "1 promoted" in tacticopt("rebuild", *CPU).stdout
    unchanged = tacticopt("rebuild", *CPU, "--json", PYTHONPROFILEIMPORTTIME="1")
    assert unchanged.json["changed"] is False
    imported = {line.rpartition("|")[2].strip() for line in unchanged.stderr.splitlines()}
    assert imported & {"numpy", "onnx_ir", "optuna"} == {"numpy"}
    tacticopt("export", "net", "--output", "first.zip")
    train(1)
    assert "weights have changed" in tacticopt("rebuild", *CPU, "--dry-run").stdout
    assert tacticopt("rebuild", *CPU, "--json").json["changed"] is True
    assert "1 promoted" in (tmp_path / "engines/reports/summary.md").read_text()
    tacticopt("export", "net", "--output", "second.zip")
    assert "--force" in tacticopt("export", "net", "--output", "second.zip", status=2).stderr

    serving = ("--store", "serving")
    for archive in ("first.zip", "second.zip"):
        assert "added" in tacticopt("import", archive, *serving).stdout
    file, _ = tacticopt("export", "net", "-o", "plain", *serving, "--json").json["files"]
    np.testing.assert_allclose(answers(file), answers(tmp_path / "net.onnx"), atol=1e-6)
    assert tacticopt("prune", "--max-size", "1B", *serving, "--json").json["removed"] == []
    tacticopt("rollback", "net", "--all", *serving)
    np.testing.assert_allclose(
        answers(tacticopt("path", "net", *serving).stdout.strip()), first, atol=1e-6
    )
    assert "no earlier engine" in tacticopt("rollback", "net", *serving, status=1).stderr
    assert "Removed" in tacticopt("prune", "--max-size", "1B", *serving).stdout
    tacticopt("prune", "--max-size", "1B", "--include-named", *serving)
    assert tacticopt("list", *serving, "--json").json["entries"] == []
    assert "Going on from" in tacticopt("rebuild", *CPU, "--improve").stderr
    assert "config.pbtxt" in tacticopt("export", "net", "--format", "triton", "-o", "t").stdout


def test_an_archive_carries_only_the_name_that_was_asked_for(tacticopt, tuned):
    tuned.add("production", created="2001-01-01T00:00:00+00:00")
    tacticopt("search", tuned.model, *CPU, "--dim=batch=1:4:8", "--name=staging", "--store=store")
    tacticopt("export", "staging", "-o", "staging.zip", "--store", "store")
    assert tacticopt("import", "staging.zip", "--json").json["entries"][0]["names"] == ["staging"]


@pytest.mark.parametrize("mistake", ["trails = 2", "trials = two"])
def test_a_broken_manifest_leaves_no_green_report(tacticopt, tmp_path, mistake):
    (tmp_path / "tacticopt.toml").write_text(f'store = "mine"\n{MANIFEST}{mistake}')
    (tmp_path / "mine/reports").mkdir(parents=True)
    (tmp_path / "mine/reports/junit.xml").write_text("all passed")
    tacticopt("rebuild", status=2)
    assert list((tmp_path / "mine/reports").iterdir()) == []


@pytest.mark.skipif(has_nvidia_gpu(), reason="needs a machine with no GPU")
def test_a_container_without_its_gpu_fails(tacticopt, tmp_path, model):
    (tmp_path / "tacticopt.toml").write_text(f"[[models]]\npath = '{model('plain')}'")
    assert "no NVIDIA GPU" in tacticopt("rebuild", "--reports", "out", status=3).stdout
    assert 'errors="1"' in (tmp_path / "out/junit.xml").read_text()
    assert not (tmp_path / "engines").exists()


@pytest.mark.parametrize(
    ("words", "status", "cure"),
    [
        (("search", "MODEL", *CPU, "--require-tensorrt", "10.16"), 3, "is required"),
        (("search", "MODEL", *CPU, "--require-tensorrt", "latest"), 2, "like 10.16"),
        (("search", "MODEL", *CPU, "--device", "0,1"), 2, "one number"),
        (("search", "MODEL", *CPU, "--timing-cache", "no/where"), 2, "folder that exists"),
        (("search", "MODEL", *CPU, "--gpu-type", "L4"), 3, "no device of the type 'L4'"),
        (("search", "MODEL", *CPU, "--trial-timeout", "soon"), 2, "like 90s"),
        (("search", "MODEL", *CPU, "--max-engine-size", "0"), 2, "like 512MiB"),
        (("search", "MODEL", *CPU, "--build-route=-a=[b|c]"), 2, "TensorRT 11.1"),
        (("search", "MODEL", "--fp16"), 2, "--precision fp16"),
        (("search", "--onnx=a.onnx"), 2, "tacticopt search a.onnx"),
        (("search", "MODEL", "--trt-min-shapes", "x:[1]"), 2, "--min-shapes"),
        (("rebuild",), 2, "no manifest"),
        (("prune",), 2, "--older-than"),
        (("rollback", "dem"), 1, "Did you mean 'demo'"),
        (("import", "MODEL"), 2, "not a whole archive"),
        (("export", "demo", "-o", "MODEL", "--format", "triton"), 2, "is a file"),
        (("export", "demo", "-o", "all.tar.gz"), 2, ".zip"),
    ],
)
def test_a_mistake_is_told_its_cure(tacticopt, tuned, words, status, cure):
    words = [tuned.model if word == "MODEL" else word for word in words]
    assert cure in tacticopt(*words, "--store", "store", status=status).stderr


@pytest.mark.parametrize(("output", "is_told"), [("a.engine", True), ("a.onnx", False)])
def test_a_cpu_entry_does_not_pass_for_a_tensorrt_engine(tacticopt, tuned, output, is_told):
    said = tacticopt("export", "demo", "-o", output, "--store", "store").stderr
    assert ("is an ONNX model" in said) == is_told
