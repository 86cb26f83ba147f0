"""What a launch must know of a source without compiling it: each kernel's parameters. It is cached beside binaries."""

import json
from collections.abc import Mapping
from typing import Any, Self

import attrs

from gpucore.core import dtypes
from gpucore.core.toolchain import Parameter


@attrs.frozen
class Interface:
    kernels: Mapping[str, tuple[Parameter, ...]]  # none, if the source is native and the front end cannot read it
    asserts: bool = False  # its kernels take a report after their own parameters

    def encode(self) -> bytes:
        kernels = {
            name: [attrs.asdict(each, recurse=False) | {"dtype": _described(each.dtype)} for each in parameters]
            for name, parameters in self.kernels.items()
        }
        return json.dumps([kernels, self.asserts]).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        def parameter(fields: dict[str, Any]) -> Parameter:
            fields["dtype"] = fields["dtype"] and dtypes.dtype_of(_numpy_type(fields["dtype"]))
            return Parameter(**fields)

        kernels, asserts = json.loads(data)
        return cls({name: tuple(map(parameter, each)) for name, each in kernels.items()}, asserts)


def _described(dtype: dtypes.DType | None) -> Any:
    return dtype and (dtypes.layout_of(dtype.storage) if dtype.storage.names is not None else dtype.name)


def _numpy_type(described: Any) -> Any:
    """JSON has made lists of the tuples that stand for arrays."""
    if isinstance(described, dict):
        return described | {"formats": [*map(_numpy_type, described["formats"])]}
    return (_numpy_type(described[0]), tuple(described[1])) if isinstance(described, list) else described
