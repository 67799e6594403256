"""An image as a grid of 4 by 4 cells, and convolutions at chosen positions of such a grid."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

CELL = 4  # the stride of the first convolution in `smooth`, `shallow` and `nature`


def as_cells(images: np.ndarray) -> np.ndarray:
    """A view [..., rows, columns, 4, 4 C] of images [..., H, W, C]."""
    *leading, height, width, _ = images.shape
    return images.reshape(*leading, height // CELL, CELL, width // CELL, -1).swapaxes(-2, -3)


def changed_cells(images: np.ndarray, before: np.ndarray) -> np.ndarray:
    """From two batches [N, H, W, C] of bytes, flags [N, rows, columns]. C is 1, 2, 4 or 8."""
    count, height, width, channels = images.shape
    lines = (count, height // CELL, CELL, width * channels)
    differs = images.reshape(lines).view(np.uint32) != before.reshape(lines).view(np.uint32)
    # A line of a cell has given C flags. Read as one number, they are zero or not.
    flags: np.ndarray = np.bitwise_or.reduce(differs.view(f"u{channels}"), axis=2) != 0
    return flags


class GridLayer:
    """A convolution and its ReLU on a grid of `cell` by `cell` inputs.

    A position counts through a whole batch of grids, as if it were flat.
    """

    def __init__(self, convolution: nn.Conv2d, grid: tuple[int, ...], cell: int) -> None:
        self._convolution, self._cell = convolution, cell
        self._kernel = kernel = convolution.kernel_size[0] // cell
        self._stride = stride = convolution.stride[0] // cell
        positions = np.arange(grid[0] * grid[1]).reshape(grid)
        windows = sliding_window_view(positions, (kernel, kernel))[::stride, ::stride]
        self.grid, self._inputs = windows.shape[:2], positions.size
        self._windows = windows.reshape(-1, kernel**2)

    def spread(self, changed: np.ndarray) -> np.ndarray:
        """From flags [N, H, W] on the inputs, flags on the outputs that see any of them."""
        for size in self.grid:
            end = (size - 1) * self._stride + 1
            seen = changed[:, : end : self._stride].copy()
            for offset in range(1, self._kernel):
                seen |= changed[:, offset : offset + end : self._stride]
            changed = seen.swapaxes(1, 2)
        return np.ascontiguousarray(changed)

    def windows(self, outputs: np.ndarray) -> np.ndarray:
        """The positions of the inputs that these outputs see, one window after another."""
        image, position = np.divmod(outputs, len(self._windows))
        inputs: np.ndarray = self._windows.take(position, 0) + image[:, None] * self._inputs
        return inputs.ravel()

    def weight(self) -> Tensor:
        """[units, kernel, kernel, inputs], with the inputs in the order of a cell."""
        weight, kernel = self._convolution.weight.permute(0, 2, 3, 1), self._kernel
        weight = weight.reshape(len(weight), kernel, self._cell, kernel, -1)
        return weight.transpose(2, 3).flatten(3)

    def on_rows(self, table: Tensor, rows: np.ndarray, weight: Tensor) -> Tensor:
        """One output for each window in `rows`."""
        matrix = weight.flatten(1)
        windows = table.index_select(0, torch.from_numpy(rows)).view(-1, matrix.shape[1])
        return nn.functional.linear(windows, matrix, self._convolution.bias).relu_()

    def on_grid(self, grid: Tensor, weight: Tensor) -> Tensor:
        """Every output of [N, H, W, C]."""
        outputs = nn.functional.conv2d(
            grid.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), self._convolution.bias,
            self._stride,
        )  # fmt: skip
        return outputs.relu_().permute(0, 2, 3, 1)
