"""Find, orient and voxelise the user's meshes of class shapes."""

import io
import json
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from occ4d.errors import Occ4dError
from occ4d.fileio.files import read_json
from occ4d.ops.cpu import helper

SUFFIXES = (".obj", ".ply", ".stl", ".off", ".glb")
MAX_MEGABYTES = 64
MAX_TRIANGLES = 2_000_000
MAX_GLB_ELEMENTS = 2**25  # vertices and indices; `MAX_TRIANGLES` need under 2**24
_MAX_GAP_CELLS = 4  # holes and gaps of up to this many cells are closed
_DIRECTIONS = {
    f"{sign}{name}": scale * axis
    for sign, scale in (("+", 1), ("-", -1))
    for name, axis in zip("xyz", np.eye(3), strict=True)
}

Floats = NDArray[np.float64]


def find_meshes(directory: Path) -> list[Path]:
    """Return the mesh files at any depth, sorted. Hidden files belong to other programs."""
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def read_axes(directory: Path) -> Floats:
    """Return the (3, 3) rotation from a class directory's mesh axes to x front, y left, z up."""
    up, front = "+y", "+z" if directory.name == "pedestrian" else "-z"  # SMPL's and ShapeNet's
    if path := next(
        (p for d in (directory, directory.parent) if (p := d / "axes.json").is_file()), None
    ):
        try:
            axes = read_json(path)
            up, front = axes["up"], axes["front"]
            valid = _DIRECTIONS[up] @ _DIRECTIONS[front] == 0
        except (Occ4dError, OSError, KeyError, TypeError):
            valid = False
        if not valid:
            raise Occ4dError(
                f"{path} must give two perpendicular axes with their signs. "
                'Write it like {"up": "+y", "front": "-z"}.'
            )
    x, z = _DIRECTIONS[front], _DIRECTIONS[up]
    return np.stack([x, np.cross(z, x), z])


def voxelise_mesh(
    path: Path, box_from_mesh: Floats, cells: tuple[int, int, int]
) -> tuple[NDArray[np.bool_], Floats]:
    """Return a mesh's solid on `cells` over its bounding box, and the (3,) size in mesh units."""
    triangles = _read_triangles(path) @ box_from_mesh.T
    low, size = triangles.min((0, 1)), np.ptp(triangles, axis=(0, 1))
    if size.min() > 1e-6 * size.max():
        volume = fill_triangles((triangles - low) / size, cells)
        if volume.any():
            return volume, size
    raise Occ4dError(f"{path} is flat or encloses no volume. Remove it, or export a solid.")


def fill_triangles(triangles: Floats, cells: tuple[int, int, int]) -> NDArray[np.bool_]:
    """Return the cells that are occluded from above and from all sides by the `triangles`.

    The (F, 3, 3) triangles lie in the unit cube, and a cell is tested at its centre. Only the
    outermost surface counts, so winding, overlaps and inner parts don't matter. Unlike a flood
    fill, a visibility test can't leak through a hole into the entire interior. There is no test
    from below, because many vehicles are modelled without a floor.
    """
    volume = np.ones(cells, np.bool_)
    scaled = triangles * cells - 0.5  # cell centres are at integer coordinates
    for axis in range(3):
        order = [*(other for other in range(3) if other != axis), axis]
        view = volume.transpose(order)
        far, minus_near = _compute_depth_maps(
            np.ascontiguousarray(scaled[..., order]), *view.shape[:2]
        )
        depth = np.arange(cells[axis])
        view &= depth < _close_gaps(far)[..., None]
        if axis != 2:
            view &= -depth < _close_gaps(minus_near)[..., None]
    return volume


def _close_gaps(depth_map: Floats) -> Floats:
    """Fill the narrow pits of `depth_map` by a morphological closing."""
    window = (_MAX_GAP_CELLS + 1, _MAX_GAP_CELLS + 1)
    padded = np.pad(depth_map, _MAX_GAP_CELLS, constant_values=-np.inf)
    return sliding_window_view(sliding_window_view(padded, window).max((2, 3)), window).min((2, 3))


@helper
def _compute_depth_maps(triangles: Floats, rows: int, columns: int) -> Floats:
    """Return the (2, rows, columns) maximum z and -z of the surface at each integer (x, y).

    They are -inf where there is no surface.
    """
    depth_map = np.full((2, rows, columns), -np.inf)
    tolerance = 1e-7  # a ray along a shared edge must not slip between its two triangles
    for triangle in triangles:
        x, y, z = triangle[0, 0], triangle[0, 1], triangle[0, 2]
        ax, ay, bx, by = (
            triangle[1, 0] - x,
            triangle[1, 1] - y,
            triangle[2, 0] - x,
            triangle[2, 1] - y,
        )
        area = ax * by - ay * bx
        if abs(area) < 1e-12:
            continue
        for i in range(
            max(int(triangle[:, 0].min()), 0), min(int(triangle[:, 0].max() + tolerance) + 1, rows)
        ):
            for j in range(
                max(int(triangle[:, 1].min()), 0),
                min(int(triangle[:, 1].max() + tolerance) + 1, columns),
            ):
                a, b = ((i - x) * by - (j - y) * bx) / area, ((j - y) * ax - (i - x) * ay) / area
                if min(a, b, 1 - a - b) >= -tolerance:
                    depth = z + a * (triangle[1, 2] - z) + b * (triangle[2, 2] - z)
                    depth_map[0, i, j] = max(depth_map[0, i, j], depth)
                    depth_map[1, i, j] = max(depth_map[1, i, j], -depth)
    return depth_map


def _count_glb_elements(content: bytes) -> int:
    """Return how many elements trimesh would allocate for a GLB file's accessors.

    The file's size does not bound that: an accessor may have no data, and each primitive copies
    the accessors that it shares with others.
    """
    header = json.loads(content[20 : 20 + int.from_bytes(content[12:16], "little")])
    counts = [abs(int(accessor["count"])) for accessor in header.get("accessors", ())]
    references = [
        index
        for mesh in header.get("meshes", ())
        for primitive in mesh["primitives"]
        for index in (*primitive["attributes"].values(), primitive.get("indices"))
        if index is not None
    ]
    return max(sum(counts), sum(counts[index] for index in references))


def _read_triangles(path: Path) -> Floats:
    """Return the (F, 3, 3) vertices of every face, with the file's scene graph applied."""
    try:
        import trimesh
    except ImportError:
        raise Occ4dError(f"Reading {path} needs trimesh. Run `pip install trimesh`.") from None
    if not path.is_file():
        raise Occ4dError(f"{path} is a broken link or not a plain file. Remove or replace it.")
    if path.stat().st_size > MAX_MEGABYTES * 2**20:
        raise Occ4dError(f"{path} is over {MAX_MEGABYTES} MB. Remove or simplify it.")
    try:
        # Load from memory, so that trimesh can't open referenced materials and textures.
        content, file_type = io.BytesIO(path.read_bytes()), path.suffix[1:].lower()
        if file_type == "glb" and _count_glb_elements(content.getvalue()) > MAX_GLB_ELEMENTS:
            raise Occ4dError(
                f"{path} declares over {MAX_GLB_ELEMENTS:,} vertices and indices. Remove or "
                "simplify it."
            )
        scene = trimesh.load_scene(content, file_type, process=False, skip_materials=True)
        nodes = [scene.graph[node] for node in scene.graph.nodes_geometry]
        geometries = [(pose, scene.geometry[name]) for pose, name in nodes]
        meshes = [(pose, mesh) for pose, mesh in geometries if isinstance(mesh, trimesh.Trimesh)]
        count = sum(len(mesh.faces) for _, mesh in meshes)
        if 0 < count <= MAX_TRIANGLES:
            parts = [
                trimesh.transform_points(mesh.vertices[mesh.faces.ravel()], pose)
                for pose, mesh in meshes
            ]
            triangles = np.concatenate([part.reshape(-1, 3, 3) for part in parts])
    except Occ4dError:
        raise
    except Exception as error:  # the parsers raise arbitrary exceptions for a corrupt file
        raise Occ4dError(
            f"{path} can't be read as a mesh ({type(error).__name__}). Remove or export it again."
        ) from None
    if count == 0:
        raise Occ4dError(f"{path} has no faces. Remove it, or export it as a triangle mesh.")
    if count > MAX_TRIANGLES:
        raise Occ4dError(f"{path} has over {MAX_TRIANGLES:,} triangles. Remove or simplify it.")
    if not np.isfinite(triangles).all():
        raise Occ4dError(f"{path} has vertices that are not finite. Remove or repair it.")
    return triangles
