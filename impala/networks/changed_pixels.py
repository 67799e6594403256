"""The encoder's convolutions, computed only where the screen has changed.

Most of an Atari screen is as it was a step ago, and so is every output that sees only such pixels.
Features and gradients are those of the plain encoder, up to rounding. The cells of an image, and
then each layer's outputs, are the rows of a table, from which the next layer gathers its windows.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from impala.networks.cells import CELL, GridLayer, as_cells, changed_cells
from impala.networks.encoder import Encoder
from impala.networks.normalizers import TaskPixelNormalizer, standardise

_BUSY = 0.6  # where a larger share of a layer's outputs changes, computing them all is faster


def suits(encoder: Encoder) -> bool:
    """Whether this is `smooth`, `shallow` or `nature` on the CPU, with one image of whole cells."""
    if encoder.own_torso or len(encoder.parts) > 1:
        return False
    part, first = encoder.parts[0], next(encoder.torsos[0].children())
    return (
        isinstance(first, nn.Conv2d)
        and (first.stride, first.padding) == ((CELL, CELL), (0, 0))
        and first.weight.is_cpu
        and (len(part.shape), part.channels_first, part.dtype) == (3, False, "uint8")
        and part.shape[0] % CELL == part.shape[1] % CELL == 0
        and part.shape[2] in (1, 2, 4, 8)
    )


class _Layers:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, (self._part,) = encoder, encoder.parts
        self._torso = cast(nn.Sequential, encoder.torsos[0])
        self._layers: list[GridLayer] = []
        grid, cell = tuple(side // CELL for side in self._part.shape[:2]), CELL
        for module in self._torso:
            if isinstance(module, nn.Conv2d):
                self._layers.append(GridLayer(module, grid, cell))
                grid, cell = self._layers[-1].grid, 1
        self._dense = self._torso[2 * len(self._layers) :]

    def _statistics(self) -> list[Tensor]:
        """The normaliser's centre and gain as tables of cells; empty without one."""
        (normalizer,) = self._encoder.normalizers
        arrays = () if normalizer is None else (normalizer.centre(), normalizer.gain)
        return [torch.tensor(as_cells(x.numpy())).flatten(-2).flatten(0, -2) for x in arrays]

    def _sets(self, images: np.ndarray) -> np.ndarray | None:
        """Which task's statistics each image gets, where there are several."""
        (normalizer,) = self._encoder.normalizers
        if not isinstance(normalizer, TaskPixelNormalizer):
            return None
        return normalizer.nearest(torch.from_numpy(images)).numpy()

    def _cells(
        self,
        images: np.ndarray,
        positions: np.ndarray,
        statistics: list[Tensor],
        sets: np.ndarray | None,
    ) -> Tensor:
        """The table of these cells, as the encoder would see them."""
        cells = as_cells(images)
        image, row, column = np.unravel_index(positions, cells.shape[:3])
        table = torch.from_numpy(cells[image, row, column]).flatten(1).float()
        if not statistics:
            return table.div_(self._part.scale)
        if sets is not None:
            row = row + sets[image] * cells.shape[1]
        within = torch.from_numpy(row * cells.shape[2] + column)
        return standardise(table, *(x.index_select(0, within) for x in statistics))


class UnrollEncoder(_Layers):
    """Encodes `width` unrolls at once, flattened from [T, width]."""

    def __init__(self, encoder: Encoder, width: int) -> None:
        super().__init__(encoder)
        self._width = width

    def __call__(self, observations: Mapping[str, Tensor]) -> Tensor:
        images, width = observations[self._part.name].contiguous().numpy(), self._width
        # An unroll's first image has no past, but shares its background with its neighbour's.
        beside = changed_cells(images[1:width], images[: width - 1])
        later = changed_cells(images[width:], images[:-width])
        changed = np.concatenate([np.ones((1, *later.shape[1:]), bool), beside, later])
        if (sets := self._sets(images)) is not None:
            changed[1:width][sets[1:width] != sets[: width - 1]] = True
            changed[width:][sets[width:] != sets[:-width]] = True
        needed = self._layers[0].spread(changed)
        if np.count_nonzero(needed) > _BUSY * needed.size:
            return self._encoder.plain(observations)

        table = self._cells(images, np.flatnonzero(changed), self._statistics(), sets)
        rows, depth = _latest_rows(changed, width), 0
        for layer in self._layers:
            changed = layer.spread(changed) if depth else needed
            outputs = np.flatnonzero(changed)
            if len(outputs) > _BUSY * changed.size:
                break
            table = layer.on_rows(table, rows.take(layer.windows(outputs)), layer.weight())
            rows, depth = _latest_rows(changed, width), depth + 1
        grid = table.index_select(0, torch.from_numpy(rows.ravel())).view(*rows.shape, -1)
        features: Tensor = self._torso[2 * depth :](grid.permute(0, 3, 1, 2))
        return features


def _latest_rows(changed: np.ndarray, width: int) -> np.ndarray:
    """For each position, the table's row from when it last changed."""
    rows = np.zeros(changed.size, np.int64)
    positions = np.flatnonzero(changed)
    rows[positions] = np.arange(len(positions))
    steps = rows.reshape(-1, width, changed[0].size)
    np.maximum.accumulate(steps[0], out=steps[0])
    for t in range(1, len(steps)):
        np.maximum(steps[t], steps[t - 1], out=steps[t])
    return rows.reshape(changed.shape)


class StepEncoder(_Layers):
    """Encodes the same environments step after step, without gradients."""

    _images: np.ndarray | None = None
    _last_sets: np.ndarray | None = None

    def forget(self) -> None:
        """Call this whenever the weights have changed."""
        self._images = None

    def __call__(self, observations: Mapping[str, Tensor]) -> Tensor:
        images = observations[self._part.name].numpy()
        sets = self._sets(images)
        if self._images is None or (sets is not None and (sets != self._last_sets).any()):
            self._encode_all(images, sets)
        else:
            self._encode_changes(images, changed_cells(images, self._images), sets)
        self._images, self._last_sets = images.copy(), sets
        features: Tensor = self._dense(self._grids[-1].permute(0, 3, 1, 2))
        return features

    def _encode_all(self, images: np.ndarray, sets: np.ndarray | None) -> None:
        self._tables, self._weights = self._statistics(), [x.weight() for x in self._layers]
        cells = torch.from_numpy(as_cells(images)).flatten(3).float()
        if self._tables:
            flat = cells.flatten(1, 2)
            index = 0 if sets is None else torch.from_numpy(sets)
            standardise(flat, *(x.view(-1, *flat.shape[1:])[index] for x in self._tables))
        else:
            cells /= self._part.scale
        self._grids = [cells]
        for layer, weight in zip(self._layers, self._weights, strict=True):
            self._grids.append(layer.on_grid(self._grids[-1], weight).contiguous())

    def _encode_changes(
        self, images: np.ndarray, changed: np.ndarray, sets: np.ndarray | None
    ) -> None:
        positions, grids = np.flatnonzero(changed), self._grids
        table = grids[0].flatten(0, 2)
        table.numpy()[positions] = self._cells(images, positions, self._tables, sets).numpy()
        for depth, (layer, weight) in enumerate(zip(self._layers, self._weights, strict=True)):
            changed = layer.spread(changed)
            positions = np.flatnonzero(changed)
            if len(positions) > _BUSY * changed.size:
                grids[depth + 1] = layer.on_grid(grids[depth], weight).contiguous()
            else:
                outputs = layer.on_rows(
                    grids[depth].flatten(0, 2), layer.windows(positions), weight
                )
                grids[depth + 1].flatten(0, 2).numpy()[positions] = outputs.numpy()
