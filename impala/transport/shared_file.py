"""A file without a name that a spawned process inherits. The kernel frees it with its last user."""

import os
import tempfile
from multiprocessing.reduction import DupFd
from typing import Any


class SharedFile:
    def __init__(self, inherited: Any = None) -> None:
        if inherited is not None:
            self.descriptor: int = inherited.detach()
        elif hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("impala")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (DupFd(self.descriptor),)

    def write(self, data: bytes) -> None:
        os.ftruncate(self.descriptor, len(data))
        written = 0
        while written < len(data):
            written += os.pwrite(self.descriptor, data[written:], written)

    def read(self) -> bytes:
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)

    def close(self) -> None:
        os.close(self.descriptor)
