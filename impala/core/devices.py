"""Choosing the device for a network, and giving it work without waiting for it."""

import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from impala.core.console import log
from impala.core.errors import InputError, one_line

Note = TypeVar("Note")


def find_device(name: str, flag: str) -> torch.device:
    """The device that `name` stands for, if this machine has it and it works."""
    if name == "auto":
        return _best_device()
    kind, colon, index = name.partition(":")
    if name not in ("cpu", "mps") and (kind != "cuda" or (colon and not index.isdecimal())):
        raise InputError(f"{flag} must be auto, cpu, cuda, cuda:N or mps, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        built = "" if torch.version.cuda else ", because this build of it has no CUDA"
        raise InputError(
            f"{flag} {name}: PyTorch finds {torch.cuda.device_count()} CUDA devices here{built}"
        )
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError(f"{flag} mps needs Apple silicon, and PyTorch finds none here")
    device = torch.device(kind, int(index)) if index else torch.device(kind)
    if kind == "cuda" and (problem := _cuda_problem(device)):
        raise InputError(f"{flag} {name}: {problem}")
    return device


@functools.cache
def _best_device() -> torch.device:
    with warnings.catch_warnings(record=True, action="always") as caught:
        available = torch.cuda.is_available()
    # With a driver that is too old for the wheel, PyTorch only warns and finds no device.
    problem = " ".join(" ".join(str(warning.message).split()) for warning in caught)
    if available and not (problem := _cuda_problem(torch.device("cuda"))):
        return torch.device("cuda")
    if problem:
        log.warning(f"Using the CPU, because the GPU does not work: {problem}")
    return torch.device("cpu")


@functools.cache
def _cuda_problem(device: torch.device) -> str:
    """Why the device cannot run a kernel; empty if it can."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            return one_line(error)
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"PyTorch {torch.__version__} was built for {', '.join(torch.cuda.get_arch_list())}, "
            f"and this card is sm_{major}{minor}; install a build for it from pytorch.org"
        )
    return ""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`. On CUDA the copy goes through pinned memory and does not block."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16. Emulating them is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # PyTorch 2.8 has no public way to ask this.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def copy_to_device(target: Tensor, source: Tensor) -> None:
    """As `to_device`, but into a tensor that is already there."""
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=target.is_cuda)


class LateReads(Generic[Note]):
    """Copies tensors to the host without waiting, and hands them over once they are there.

    Each comes with the note that it was started with. Off CUDA, that is at once.
    """

    _MOST_PENDING = 8  # how far the host may run ahead of the device

    def __init__(self) -> None:
        self._pending: deque[tuple[Tensor, Any, Note]] = deque()

    def __len__(self) -> int:
        return len(self._pending)

    def start(self, tensor: Tensor, note: Note) -> None:
        if not tensor.is_cuda:
            self._pending.append((tensor.detach().cpu(), None, note))
            return
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        host.copy_(tensor.detach(), non_blocking=True)
        # A wait for it sleeps. By default it would spin, on a core that an actor could use.
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(tensor.device))
        self._pending.append((host, event, note))

    def finished(self, wait: bool = False) -> Iterator[tuple[Tensor, Note]]:
        while self._pending:
            host, event, note = self._pending[0]
            if event is not None and not event.query():
                if not wait and len(self._pending) <= self._MOST_PENDING:
                    return
                event.synchronize()
            self._pending.popleft()
            yield host, note


class CudaGraph:
    """A function whose kernels are recorded once, and from then on launched in one call.

    Its Python code no longer runs then. So it must do the same each time, take its inputs from
    tensors that stay in place, and read nothing back from the device.
    """

    _EAGER_CALLS = 2  # libraries choose their kernels and allocate in these

    def __init__(self, function: Callable[[], Tensor], device: torch.device) -> None:
        self._function, self._device, self._calls = function, device, 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)

    def __call__(self) -> Tensor:
        """The function's result, which the next call overwrites."""
        self._calls += 1
        with torch.cuda.device(self._device):
            if self._calls <= self._EAGER_CALLS:
                torch.cuda.synchronize()
                with torch.cuda.stream(self._stream):
                    self._result = self._function()
                torch.cuda.synchronize()
                return self._result
            if self._calls == self._EAGER_CALLS + 1:
                mode = "thread_local"  # a checkpoint may be being written meanwhile
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode=mode):
                    self._result = self._function()
            self._graph.replay()
        return self._result
