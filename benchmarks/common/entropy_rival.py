"""An INT8 engine as `trtexec --int8 --fp16 --calib` users get it. TensorRT 11 has no calibrator."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.common.searched_sets import input_sets, reference_outputs
from tacticopt.accuracy.gate import Gate
from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.build.configure import Configurator
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tacticopt.backends.timers import loaded_timer
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import CUDA_GRAPH, PRECISION
from tacticopt.core.records.tensors import Arrays
from tacticopt.gpu.lock import device_lock
from tacticopt.measure.race import Loader
from tacticopt.store.entry import Entry

ENTROPY = "entropy INT8"


def entropy_rival(entry: Entry, inputs: Path, scratch: Path) -> Loader:
    """Calibrated on the samples that calibrated the search, and judged on its held-out ones."""
    record, sets = entry.record, input_sets(entry, inputs, scratch)
    runtime, held_out = BackendChoice(record.target.backend).runtime(), sets.split.held_out
    source = BuildInput(Path(record.model_path), record.model, record.request, (), scratch)
    plan = EngineFiles(
        scratch / runtime.engine_file, None, {CUDA_GRAPH: True}, record.model.outputs
    )
    with device_lock(runtime.device_id):
        _build(runtime, source, sets.for_calibration(), plan.engine)
        with closing(runtime.open(plan)) as session:
            accuracy = Gate(record.model.outputs, record.gates, record.request.tolerance).judge(
                reference_outputs(entry).select(held_out),
                map(session.run, sets.all.select(held_out)),
                sets.samples(held_out),
            )
    print(f"  {ENTROPY} has {accuracy.task or accuracy}")
    return partial(loaded_timer, runtime, plan, entry.workload(), "median")


def _build(
    runtime: TensorRTRuntime, source: BuildInput, batches: Iterator[Arrays], engine: Path
) -> None:
    library, driver, trt = runtime.library, runtime.driver, runtime.library.trt
    with driver.activate(), ExitStack() as stack:
        stream, addresses = stack.enter_context(closing(driver.stream())), {}

        class Calibrator(trt.IInt8EntropyCalibrator2):
            def get_batch_size(self) -> int:
                # The batch is a dimension of the tensors.
                return 1

            def get_batch(self, names: list[str]) -> list[int] | None:
                if (arrays := next(batches, None)) is None:
                    return None
                for name in names:
                    if name not in addresses:
                        memory = closing(driver.allocate(arrays[name].nbytes))
                        addresses[name] = stack.enter_context(memory).address
                    stream.upload(addresses[name], arrays[name])
                stream.synchronize()
                return [addresses[name] for name in names]

            def read_calibration_cache(self) -> None:
                return None

            def write_calibration_cache(self, cache: bytes) -> None:
                return None

        builder = trt.Builder(library.logger)
        network, config = library.create_network(builder), builder.create_builder_config()
        parser = trt.OnnxParser(network, library.logger)
        if not parser.parse_from_file(str(source.path)):
            raise library.failure("cannot parse the model")
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.name in source.request.shapes:
                tensor.shape = source.request.shapes[tensor.name].opt
        settings = {PRECISION: "int8+fp16", "avg_timing_iterations": 8}
        Configurator(library, config).apply(settings, source.request)
        calibrator = Calibrator()
        config.int8_calibrator = calibrator
        if (plan := builder.build_serialized_network(network, config)) is None:
            raise library.failure("could not build the engine")
        engine.write_bytes(plan)
