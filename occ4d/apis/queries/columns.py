"""The voxel columns of one frame that a vehicle on the ground could hit."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from occ4d.apis.queries.frames import Frame
from occ4d.apis.queries.ground import Ground
from occ4d.instances import Instances
from occ4d.ops import cpu

# The roles of labels. The last three count only where they are raised above the ground.
IGNORED, STATIC, MOVABLE, SURFACE, MOVABLE_SURFACE, FREE = range(6)
MAX_OBJECT_AREA = 80.0  # m², above which a connected component is static
MIN_UNLABELLED_AREA = 0.6  # m², below which one that is labelled free is static
MIN_RISK = 0.01  # probability below which a voxel that is labelled free is left out
TILE_SIZE = 8  # columns along each side of a group of static ones


class Columns(NamedTuple):
    """N columns in G groups, group by group.

    Attributes:
        positions: (N, 2) centres in the present frame, in metres.
        probabilities: (N,) the highest among a column's voxels.
        sizes: (G,) column counts, each at least 1.
        identities: (G,) a tile's index, a component's class label, or an instance's index.
    """

    positions: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    sizes: NDArray[np.int64]
    identities: NDArray[np.int64]

    @classmethod
    def from_keys(cls, positions: NDArray, probabilities: NDArray, keys: NDArray) -> "Columns":
        """Group the columns that have equal (N,) `keys`, which become the identities."""
        order = np.argsort(keys, kind="stable")
        identities, sizes = np.unique(keys, return_counts=True)
        return cls(positions[order], probabilities[order].astype(float), sizes, identities)

    def compute_centroids(self) -> NDArray[np.float64]:
        starts = self.sizes.cumsum() - self.sizes
        return np.add.reduceat(self.positions, starts) / self.sizes[:, None]

    def select_rows(self, is_selected: NDArray[np.bool_]) -> "Columns":
        keys = np.arange(len(self.sizes)).repeat(self.sizes)[is_selected]
        return Columns.from_keys(self.positions[is_selected], self.probabilities[is_selected], keys)

    def select_groups(self, groups: NDArray[np.intp]) -> "Columns":
        sizes = self.sizes[groups]
        offsets = (self.sizes.cumsum()[groups] - sizes.cumsum()).repeat(sizes)
        rows = offsets + np.arange(len(offsets))
        return Columns(
            self.positions[rows], self.probabilities[rows], sizes, self.identities[groups]
        )


NO_COLUMNS = Columns(np.empty((0, 2)), np.empty(0), np.empty(0, int), np.empty(0, int))


def get_tile_keys(rows: NDArray, columns: NDArray) -> NDArray[np.int64]:
    return rows // TILE_SIZE << 32 | columns // TILE_SIZE


def extract_semantic_columns(
    frame: Frame, ground: Ground, heights: NDArray, roles: NDArray, min_probability: float
) -> tuple[Columns, Columns]:
    """Return the static columns by tile, and the movable ones by connected component.

    Args:
        heights: the vehicle's lowest and highest z at the present pose, with margins.
        roles: (256,) of each label.
        min_probability: the least that a voxel with an occupied label gets.
    """
    if frame.labels is None:
        return NO_COLUMNS, NO_COLUMNS
    grid, layer_height = frame.grid, frame.present_from_index[2, 2]
    rows, columns = np.ogrid[: grid.shape[0], : grid.shape[1]]
    middle = (heights.mean() - grid.origin[2]) / grid.voxel_size
    x, y, z = frame.get_positions(rows + 0.5, columns + 0.5, middle)
    cells = ground.get_cells(x, y)
    lowest, highest = ground.lowest.take(cells), ground.highest.take(cells)
    bounds = np.stack([lowest + heights[0], highest + heights[1]])
    bounds = (middle + (bounds - z) / layer_height).clip(0, grid.shape[2])
    # With one class, a bump in the ground is the only sign of a low obstacle.
    raised_layers = ground.find_raised_layers(frame, detects_bumps=roles[1] == FREE)
    probabilities = (
        np.empty((0, 0, 0), "f4") if frame.probabilities is None else frame.probabilities
    )
    static, movable, labels = _collapse_columns(
        frame.labels, probabilities, roles, bounds, raised_layers, min_probability
    )

    positions = np.stack([x.ravel(), y.ravel()], axis=1)
    # Likely voxels beside a labelled obstacle are its uncertain outline, and no object.
    is_unlabelled = (roles[labels] == FREE) & (movable > 0)
    if is_unlabelled.any():
        is_labelled = ((movable > 0) & ~is_unlabelled) | (static >= min_probability)
        is_outline = is_unlabelled & ndimage.maximum_filter(is_labelled, 5)
        static[is_outline], movable[is_outline] = np.maximum(static, movable)[is_outline], 0
    indices = np.flatnonzero(movable)
    components = _label_components(indices, labels)
    areas = np.bincount(components)[components] * grid.voxel_size**2
    is_object = (areas <= MAX_OBJECT_AREA) & (
        ~is_unlabelled.take(indices) | (areas >= MIN_UNLABELLED_AREA)
    )
    others, indices = indices[~is_object], indices[is_object]
    static.flat[others] = np.maximum(static.flat[others], movable.flat[others])
    keys = components[is_object] << 8 | labels.take(indices)
    objects = Columns.from_keys(positions[indices], movable.take(indices), keys)
    indices = np.flatnonzero(static)
    keys = get_tile_keys(*np.divmod(indices, grid.shape[1]))
    tiles = Columns.from_keys(positions[indices], static.take(indices), keys)
    return tiles, objects._replace(identities=objects.identities & 255)


def _label_components(indices: NDArray[np.intp], labels: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return a component number for each of (N,) sorted flat `indices` into (X, Y) `labels`.

    Columns of one label that share a side or a corner are connected.
    """
    width, values = labels.shape[1] + 1, labels.take(indices)
    padded = indices + indices // labels.shape[1]  # so that no row's end touches the next row
    neighbours = padded[:, None] + (1, width - 1, width, width + 1)
    targets = np.searchsorted(padded, neighbours).clip(max=len(padded) - 1)
    sources, sides = (
        (padded[targets] == neighbours) & (values[targets] == values[:, None])
    ).nonzero()
    edges = np.ones(len(sources), bool), (sources, targets[sources, sides])
    graph = csr_array(edges, shape=(len(indices),) * 2)
    return connected_components(graph, directed=False)[1].astype(np.int64)


def extract_instance_columns(
    frame: Frame,
    instances: Instances,
    step: int,
    ground: Ground,
    heights: NDArray,
    min_probability: float,
) -> Columns:
    """Return the columns of each instance at one `step`. See `extract_semantic_columns`."""
    masks, grid = instances.masks.select(slice(None), slice(step, step + 1)), frame.grid
    owners = np.arange(len(instances)).repeat(masks.counts[:, 0])
    x, y, z = frame.get_positions(*np.add(np.unravel_index(masks.voxels, grid.shape), 0.5))
    cells = ground.get_cells(x, y)
    is_reachable = z + grid.voxel_size / 2 > ground.lowest.take(cells) + heights[0]
    is_reachable &= z - grid.voxel_size / 2 < ground.highest.take(cells) + heights[1]
    keys = owners << 32 | masks.voxels // grid.shape[2]
    rows = np.flatnonzero(is_reachable)[np.unique(keys[is_reachable], return_index=True)[1]]
    probabilities = np.maximum(instances.scores[owners[rows]].astype(float), min_probability)
    return Columns.from_keys(np.stack([x[rows], y[rows]], 1), probabilities, owners[rows])


@cpu.helper
def _collapse_columns(
    labels: Any,
    probabilities: Any,
    roles: Any,
    bounds: Any,
    raised_layers: Any,
    min_probability: float,
) -> Any:
    """Return (X, Y) maps: the highest static and movable probability, and the movable label.

    `bounds` is the (2, X, Y) range of continuous z indices to read. A likely voxel that is labelled
    free may be an object at an uncertain position, so it is movable, with the free label.
    """
    rows, columns, _ = labels.shape
    static, movable = np.zeros((rows, columns)), np.zeros((rows, columns))
    movable_labels, has_probabilities = np.zeros((rows, columns), np.uint8), probabilities.size > 0
    for x in range(rows):
        for y in range(columns):
            for z in range(int(bounds[0, x, y] + 1e-6), int(np.ceil(bounds[1, x, y] - 1e-6))):
                label = labels[x, y, z]
                role = roles[label]
                if role == IGNORED or (role >= SURFACE and z < raised_layers[x, y]):
                    continue
                probability = probabilities[x, y, z] if has_probabilities else 1.0 * (role != FREE)
                if role == FREE and probability < min_probability:
                    static[x, y] = max(static[x, y], probability * (probability >= MIN_RISK))
                elif role in (STATIC, SURFACE):
                    static[x, y] = max(static[x, y], probability, min_probability)
                else:
                    if role != FREE or movable[x, y] == 0:
                        movable_labels[x, y] = label
                    movable[x, y] = max(movable[x, y], probability, min_probability)
    return static, movable, movable_labels
