"""`bench` and `profile` on TensorRT files from other tools, with the stand-in's clock."""

import json

import pytest

from tacticopt import InputError
from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tacticopt.cli.views.bench import print_bench
from tacticopt.diagnose.bench import BenchPlan, bench
from tacticopt.diagnose.profile import profile
from tacticopt.diagnose.subjects import DiagnoseOptions, opened
from tacticopt.report.console import make_console
from tacticopt.store.store import Store
from tests.backends.sources import source_of
from tests.fakes.driver import HostDriver
from tests.fakes.tensorrt import StandIn


@pytest.fixture
def files(rtx, model, tmp_path, monkeypatch):
    driver = HostDriver()
    library = Library("tensorrt-rtx", StandIn(rtx.trt, driver))
    monkeypatch.setattr(BackendChoice, "runtime", lambda self: TensorRTRuntime(library, driver))
    builder = TensorRTBuilder(library, driver)
    source = source_of(model("open_batch"), builder, tmp_path, dims=["batch=1:4:8"])
    prepare_and_build(builder, source, {"precision": "tf32"}, tmp_path)
    header = json.dumps({"task": "detect"}).encode()
    plan = (tmp_path / "model.engine").read_bytes()
    (tmp_path / "yolo.engine").write_bytes(len(header).to_bytes(4, "little") + header + plan)
    yield [str(tmp_path / name) for name in ("model.engine", "yolo.engine")]
    assert driver.open_resources == 0


def setting(tmp_path, **options):
    return DiagnoseOptions(Store(tmp_path / "store"), BackendChoice("tensorrt-rtx"), **options)


def test_an_engine_races_its_copy_behind_a_header(files, tmp_path, capsys):
    with opened(files, setting(tmp_path, flush_l2=True)) as subjects:
        result = bench(subjects, BenchPlan())
    first, second = result.engines
    assert (second.verdict, first.shapes, first.cuda_graph) == ("same", {"x": (4, 16)}, False)
    assert (first.latency_ms.value, first.graph_ms) == pytest.approx((0.5, 0.5))
    assert first.throughput_per_s == pytest.approx(2000)
    print_bench(make_console(), result)
    assert "without a CUDA graph; with one the latency is 0.5000 ms" in capsys.readouterr().out


def test_shapes_must_lie_in_the_engines_profile(files, tmp_path):
    with opened(files[:1], setting(tmp_path, shapes="x:8x16")) as (subject,):
        assert subject.inputs["x"].shape == (8, 16)
        assert [layer.name for layer in profile(subject, None).layers] == ["hidden_node", "y_node"]
    with (
        pytest.raises(InputError, match="1x16 to 8x16"),
        opened(files, setting(tmp_path, shapes="x:9x16")),
    ):
        pass


@pytest.mark.parametrize("content", [b"", b"junk"])
def test_a_file_that_is_no_engine_is_bad_input(files, tmp_path, content):
    (tmp_path / "bad.engine").write_bytes(content)
    with (
        pytest.raises(InputError, match="cannot load"),
        opened([str(tmp_path / "bad.engine")], setting(tmp_path)),
    ):
        pass
