import errno

import pytest

from tacticopt.core import memory


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        ImportError("libonnx.so: failed to map segment from shared object"),
        RuntimeError("can't start new thread"),
    ],
)
def test_each_way_to_run_out_of_memory_exits_with_3_and_the_limit(command, monkeypatch, error):
    def failing(*arguments):
        raise error

    monkeypatch.setattr(memory, "_address_space_limit", lambda: 512 << 20)
    monkeypatch.setattr("tacticopt.store.store.Store.slots", failing)
    assert "Memory ran out, under a limit of 512.0 MiB" in command("list", status=3).stderr
