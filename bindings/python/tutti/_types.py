"""The kinds of argument that the stub names."""

import datetime
from typing import Any, Literal, Protocol, TypeAlias


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


Array: TypeAlias = SupportsDLPack | SupportsBuffer
Stream: TypeAlias = int | SupportsCudaStream | TorchStream | CupyStream
Duration: TypeAlias = float | datetime.timedelta
Op: TypeAlias = Literal["sum", "avg", "product", "min", "max", "bit_and", "bit_or", "bit_xor"]
Compression: TypeAlias = Literal["none", "bf16", "int8"]
Message: TypeAlias = tuple[Array, int] | tuple[Array, int, int]
