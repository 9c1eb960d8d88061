"""Opening a user's model in ONNX Runtime, which refuses some opsets and symbolic links."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_ABOUT_THE_SPELLING = re.compile(r"(?i)opset|IR version|NOT_IMPLEMENTED|External data path")


def open_given_model(path: Path, options: Any, new_session: Callable[[Path | bytes], Any]) -> Any:
    """Open the model, or else its compatibility copy. `new_session` must use these `options`."""
    try:
        session = new_session(path)
        # ONNX Runtime takes a declared 0 for a fixed size, and the copy leaves it open.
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
