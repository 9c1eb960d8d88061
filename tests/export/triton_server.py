"""A real Triton server on loopback, with its Python back end in the place of TensorRT's."""

import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

from google.protobuf import text_format
from tritonclient import grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from scripts.install_triton import FOLDER

STAND_IN = Path(__file__).parents[1] / "fakes" / "triton_model.py"
SERVER = FOLDER / "pytriton" / "tritonserver"
PATIENCE_S = 120


class _Client(grpc.InferenceServerClient):
    def __del__(self):
        """It is closed already, and closing it again fails as Python exits."""


def use_python_back_end(folder, onnx_file=None):
    """Change only what names the back end and its device, in an exported model's folder."""
    schema, path = grpc.model_config_pb2, folder / "config.pbtxt"
    config = text_format.Parse(path.read_text(), schema.ModelConfig())
    config.platform, config.backend, config.default_model_filename = "", "python", "model.py"
    for group in config.instance_group:
        group.kind = schema.ModelInstanceGroup.KIND_CPU
        # Triton takes profiles for TensorRT alone.
        group.ClearField("profile")
    path.write_text(text_format.MessageToString(config))
    shutil.copy(STAND_IN, folder / "1" / "model.py")
    if onnx_file:
        shutil.copy(onnx_file, folder / "1" / "model.onnx")


def batches_of(folder):
    return [int(line) for line in (folder / "batches.log").read_text().split()]


def request_of(arrays):
    return [
        grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


@contextmanager
def serving(repository):
    """Yields a client, once every model of the repository is loaded and warm."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    libraries = [FOLDER / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PATH": os.pathsep.join([str(_python_for(repository)), os.defpath]),
    }
    environment.pop("PYTHONPATH", None)
    command = [
        SERVER / "bin" / "tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={SERVER / 'backends'}",
        *("--grpc-address=127.0.0.1", f"--grpc-port={port}"),
        *("--allow-http=false", "--allow-metrics=false", "--exit-timeout-secs=0"),
        # This starts one more Python for each model, only to ask it for a configuration.
        "--disable-auto-complete-config",
    ]
    log = repository.parent / "triton.log"
    with log.open("wb") as file:
        server = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    options += [(f"grpc.{end}_reconnect_backoff_ms", 100) for end in ("initial", "min", "max")]
    try:
        with _Client(f"127.0.0.1:{port}", channel_args=options) as client:
            deadline = time.monotonic() + PATIENCE_S
            while not _is_ready(client):
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield client
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(10)
        # The back end's Python processes are in the server's group.
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _python_for(repository):
    """The back end takes its packages from the Python on PATH: here NumPy 1.26, then ours."""
    venv.create(folder := repository.parent / "triton-python", symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "triton.pth").write_text(f"{FOLDER}\n{sysconfig.get_path('platlib')}\n")
    return folder / "bin"


def _is_ready(client):
    with suppress(InferenceServerException):
        return client.is_server_ready()
    return False
