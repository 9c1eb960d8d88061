"""Opening a model in ONNX Runtime, which refuses some opsets and symbolic links."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tacticopt.core.ort_import import import_onnxruntime

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_ABOUT_THE_SPELLING = re.compile(r"(?i)opset|IR version|NOT_IMPLEMENTED|External data path")
_FATAL_ONLY = 4


def open_session(model: Path | bytes, plugins: Iterable[str | Path] = ()) -> Any:
    """A silent session on the CPU, which runs each node as the graph has it."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    # Builds and other searches share the cores, and threads that spin then slow them all.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for plugin in plugins:
        options.register_custom_ops_library(str(plugin))
    new = partial(
        onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"]
    )
    return new(model) if isinstance(model, bytes) else open_given_model(model, options, new)


def open_given_model(path: Path, options: Any, new_session: Callable[[Path | bytes], Any]) -> Any:
    """Open the model, or else its compatibility copy. `new_session` must use these `options`."""
    try:
        session = new_session(path)
        # ONNX Runtime takes a declared 0 for a fixed size, and the copy leaves it dynamic.
        if not any(0 in each.shape for each in session.get_inputs()):
            return session
    except Exception as error:  # ONNX Runtime's errors share no base class
        if not _ABOUT_THE_SPELLING.search(str(error)):
            raise
    # Imported late, since onnx is slow to import.
    from tacticopt.model.compatibility import make_compatible

    data, folder = make_compatible(path)
    options.add_session_config_entry(_WEIGHTS_FOLDER, str(folder))
    return new_session(data)
