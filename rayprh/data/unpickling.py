"""Read pickles without executing the globals that they reference.

In a checkpoint every class and function, including torch's, becomes a no-op stub, and the required tensors
are built from the stubs' arguments. `torch.load` with a custom pickle module is insufficient, because it
passes an archive with TorchScript's layout to the JIT.
"""

import codecs
import collections
import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
from torch import Tensor

from rayprh.data.formats.base import translate_read_errors
from rayprh.errors import InputError

MAX_PICKLE_BYTES = 1 << 26  # Excluding tensor storage.
MAX_WEIGHT_BYTES = 1 << 32

_STORAGE_TYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
}
_STUBBED_GLOBALS = {
    "models.vit": "ViTPredictor Transformer Attention FeedForward",
    "models.proprio": "ProprioceptiveEmbedding",
    "models.vqvae": "VQVAE Quantize ResBlock Encoder Decoder",
    "models.decoder.transposed_conv": "TransposedConvDecoder",
    "torch": "device Size Tensor LongStorage IntStorage BoolStorage ByteStorage float16 bfloat16 float32",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_parameter _rebuild_parameter_with_state",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch.nn.parameter": "Parameter",
    "torch.nn.modules.activation": "GELU ReLU Sigmoid Softmax Tanh",
    "torch.nn.modules.batchnorm": "BatchNorm2d",
    "torch.nn.modules.container": "ModuleList Sequential",
    "torch.nn.modules.conv": "Conv1d Conv2d ConvTranspose2d",
    "torch.nn.modules.dropout": "Dropout",
    "torch.nn.modules.linear": "Identity Linear",
    "torch.nn.modules.normalization": "LayerNorm",
    "torch.nn.modules.upsampling": "Upsample",
    "torch.optim.adam": "Adam",
    "torch.optim.adamw": "AdamW",
    "torch.amp.grad_scaler": "GradScaler",
    "torch.cuda.amp.grad_scaler": "GradScaler",
    "accelerate.optimizer": "AcceleratedOptimizer",
    "accelerate.state": "AcceleratorState GradientState PartialState",
    "accelerate.utils.dataclasses": "DistributedType DynamoBackend GradientAccumulationPlugin PrecisionType "
    "TorchDynamoPlugin",
}
_CONTAINER_GLOBALS = {
    f"{container.__module__}.{container.__name__}": container
    for container in (collections.OrderedDict, collections.defaultdict, dict, list, set, frozenset)
}
_NUMPY_GLOBALS = {"_codecs.encode": codecs.encode, "numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray} | {
    f"numpy.{core}.{name}": rebuild
    for core in ("core", "_core")  # NumPy 1 and NumPy 2.
    for name, rebuild in (
        ("multiarray.scalar", np.int64(0).__reduce__()[0]),
        ("multiarray._reconstruct", np.zeros(1).__reduce__()[0]),
        ("numeric._frombuffer", np.zeros(1).__reduce_ex__(5)[0]),
    )
}


class ForbiddenGlobalError(InputError):
    """The pickle at `path` references the global `name`, which is not on the allowlist."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(
            f"rejected {path}: it references {name}, which is not on the allowlist; nothing was executed"
        )
        self.name = name


class Stub:
    """Replaces an instance or a function's result, and only stores its arguments and state."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, size: int, allowed: Mapping[str, Any]) -> None:
        if size > MAX_PICKLE_BYTES:
            raise InputError(f"{path} contains a pickle larger than the limit of 64 MiB")
        super().__init__(file)
        self._path, self._allowed = path, allowed

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in self._allowed:
            raise ForbiddenGlobalError(self._path, full_name)
        return self._allowed[full_name]

    def persistent_load(self, storage: Any) -> Any:
        """Return the tuple ("storage", type, key, device, size) itself, without reading the storage."""
        return storage


def load_values(path: Path) -> Any:
    """Load numbers and strings in lists or NumPy arrays. Raises `InputError` for any other pickle."""
    with translate_read_errors(path), path.open("rb") as file:
        return _RestrictedUnpickler(file, path, path.stat().st_size, _NUMPY_GLOBALS).load()


def _iterate_parameters(module: Stub, prefix: str) -> Iterator[tuple[str, Stub]]:
    for name, parameter in module.state["_parameters"].items():
        if parameter is not None:
            yield f"{prefix}.{name}", parameter
    for name, child in module.state["_modules"].items():
        if child is not None:
            yield from _iterate_parameters(child, f"{prefix}.{name}")


def _read_tensor(parameter: Stub, archive: zipfile.ZipFile, prefix: str) -> Tensor:
    (_, storage_type, key, _, _), offset, shape, strides = parameter.arguments[0].arguments[:4]
    storage = torch.frombuffer(
        bytearray(archive.read(f"{prefix}data/{key}")), dtype=_STORAGE_TYPES[storage_type.name]
    )
    if math.prod(shape) > len(storage):
        raise ValueError(f"a weight of shape {shape} has {len(storage)} values")
    return storage.as_strided(shape, strides, offset).clone()


def load_checkpoint(path: Path, modules: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the saved dictionary, with stubs for objects, and the parameters of `modules` by dotted name.

    Raises:
        InputError: The file is corrupt or too large, lacks a module, or references a forbidden global.
    """
    names = [
        *_STORAGE_TYPES,
        *(f"{module}.{name}" for module, members in _STUBBED_GLOBALS.items() for name in members.split()),
    ]
    # New classes for each file, because a pickle can set attributes on the globals that it references.
    allowed = _CONTAINER_GLOBALS | {name: type("Stub", (Stub,), {"name": name}) for name in names}
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        entry = next((entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")), None)
        if entry is None:
            raise InputError(f"{path} was not written by torch.save")
        if sum(entry.file_size for entry in archive.infolist()) > MAX_WEIGHT_BYTES:
            raise InputError(f"{path} holds more than the limit of 4 GiB")
        with archive.open(entry) as file:
            checkpoint = _RestrictedUnpickler(file, path, entry.file_size, allowed).load()
        for module in modules:
            if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get(module), Stub):
                raise InputError(f"{path} is not a DINO-WM checkpoint: it contains no module {module!r}")
        prefix = entry.filename.removesuffix("data.pkl")
        parameters = (pair for module in modules for pair in _iterate_parameters(checkpoint[module], module))
        return checkpoint, {name: _read_tensor(parameter, archive, prefix) for name, parameter in parameters}
