"""A module's weights, and their hash."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch

from tacticopt.core.errors import InputError


def named_weights(module: Any) -> list[tuple[str, Any]]:
    return [*module.named_parameters(), *module.named_buffers()]


def sha256_tensors(tensors: Iterable[tuple[str, Any]]) -> str:
    checksum = hashlib.sha256()
    for name, tensor in tensors:
        is_plain = (
            torch.is_tensor(tensor)
            and not torch.nn.parameter.is_lazy(tensor)
            and not (tensor.is_meta or tensor.is_quantized)
        )
        if not is_plain:
            raise InputError(
                f"The module's {name!r} is not a tensor with plain values.",
                "Load its weights and run it once first. For 8 bits, give the float module "
                "with precision='fp16,int8'.",
            )
        values = tensor.detach().to_dense().cpu().contiguous()
        checksum.update(repr((name, values.dtype, tuple(values.shape))).encode())
        checksum.update(values.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
