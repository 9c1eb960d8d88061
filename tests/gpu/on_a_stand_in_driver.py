"""Open a device and capture a graph on `fakes/libcuda.c`, and report as JSON.

It is a process of its own because the driver and the bindings are loaded only once.
"""

import ctypes
import json

from cuda.bindings import __version__

from tacticopt.gpu import presence
from tacticopt.gpu.bindings_driver import BindingsDriver, capture_graph

driver = presence.driver_library()
assert capture_graph(1, lambda: True, in_order=True)
ctypes.c_char.in_dll(driver, "on_host").value = b"X"
copied_from = (ctypes.c_size_t * 7).in_dll(driver, "copy")[6]
report = {
    "bindings": __version__,
    "uuid": BindingsDriver(0).device.uuid,
    "edge_data": sum((ctypes.c_uint8 * 48).in_dll(driver, "edges")),
    "removed": sum((ctypes.c_int * 6).in_dll(driver, "is_removed")),
    "copied": ctypes.string_at(copied_from).decode(),
    "tensorrt": presence.tensorrt_requirement("tensorrt"),
}
print(json.dumps(report))
