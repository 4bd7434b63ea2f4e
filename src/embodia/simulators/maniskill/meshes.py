"""This module simplifies the meshes of robots and of the floor, which are most of a picture's cost on a CPU.

Collisions use other meshes, so the physics stays exactly as it is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_CELL = 0.008  # metres; about a pixel of a small camera that sees the whole arm
_CELLS_ACROSS = 12  # at least, so that a small part such as a finger keeps its shape


class Mesh(NamedTuple):
    """A mesh has triangles, uint32 [triangles, 3], that index the rows of the other three arrays."""

    vertices: np.ndarray
    triangles: np.ndarray
    normals: np.ndarray
    uvs: np.ndarray


# A rebuild loads the same files again. The keys are a file and its scale, and the values hold its parts.
_simplified: dict[tuple[str, tuple[float, ...]], list[Mesh]] = {}


def simplify(mesh: Mesh, cell: float) -> Mesh:
    """Merge the vertices in each cell of a grid, and drop the triangles that vanish (vertex clustering).

    The corners that remain keep their own normals and texture coordinates, so edges stay sharp.
    """
    _, cell_of = np.unique(np.floor(mesh.vertices / cell), axis=0, return_inverse=True)
    sums = np.stack([np.bincount(cell_of, axis) for axis in mesh.vertices.T], axis=1)
    centres = (sums / np.bincount(cell_of)[:, None]).astype(np.float32)

    corners = cell_of[mesh.triangles]
    has_area = (corners != np.roll(corners, 1, axis=1)).all(axis=1)
    kept, triangles = np.unique(mesh.triangles[has_area], return_inverse=True)
    return Mesh(centres[cell_of[kept]], triangles.astype(np.uint32), mesh.normals[kept], mesh.uvs[kept])


def lighten(base_env: Any, robots: list[Any]) -> None:
    """Give the robots and the floor simpler meshes, in every scene. Call this before a scene is rendered."""
    for robot in robots:
        for link in robot.links:
            for component in link._objs:
                _replace_shapes(component.entity, _clustered)
    floor = base_env.scene.actors.get("ground")
    for entity in floor._objs if floor else ():
        _replace_shapes(entity, _as_one_rectangle)


def _replace_shapes(entity: Any, replacements: Callable[[Any], list[Any]]) -> None:
    """Draw an entity with other shapes. A body that is in a scene can neither gain nor lose one."""
    from sapien.render import RenderBodyComponent, RenderShapeTriangleMesh

    old_body = entity.find_component_by_type(RenderBodyComponent)
    if old_body is None:
        return
    new_body = RenderBodyComponent()
    for shape in old_body.render_shapes:
        is_mesh = isinstance(shape, RenderShapeTriangleMesh)
        for new_shape in replacements(shape) if is_mesh else [shape.clone()]:
            new_body.attach(new_shape)
    entity.remove_component(old_body)
    entity.add_component(new_body)


def _clustered(shape: Any) -> list[Any]:
    """Return a simplified shape for each material of a shape."""
    key = (shape.filename, tuple(shape.scale))
    if key not in _simplified or not shape.filename:
        meshes = [_mesh_of(part) for part in shape.parts]
        extent = np.ptp(np.concatenate([mesh.vertices for mesh in meshes]), axis=0).max()
        cell = min(_CELL / np.abs(shape.scale).max(), extent / _CELLS_ACROSS)
        _simplified[key] = [simplify(mesh, cell) for mesh in meshes]
    parts = zip(_simplified[key], shape.parts, strict=True)
    return [_shape_like(shape, mesh, part.material) for mesh, part in parts if len(mesh.triangles)]


def _as_one_rectangle(shape: Any) -> list[Any]:
    """Return ManiSkill's floor, a flat grid of 20,000 triangles, as two. Any other floor stays as it is."""
    part = shape.parts[0]
    mesh = _mesh_of(part)
    x, y, z = mesh.vertices.T
    if shape.filename or np.ptp(z):
        return [shape.clone()]
    corners = [np.argmin(x + y), np.argmax(x - y), np.argmax(x + y), np.argmin(x - y)]  # anticlockwise
    triangles = np.array([[0, 1, 2], [0, 2, 3]], np.uint32)
    rectangle = Mesh(mesh.vertices[corners], triangles, mesh.normals[corners], mesh.uvs[corners])
    return [_shape_like(shape, rectangle, part.material)]


def _mesh_of(part: Any) -> Mesh:
    return Mesh(part.vertices, part.triangles, part.get_vertex_normal(), part.get_vertex_uv())


def _shape_like(original: Any, mesh: Mesh, material: Any) -> Any:
    """Make a shape of a mesh, with the place and the scale of the original."""
    from sapien.render import RenderShapeTriangleMesh

    shape = RenderShapeTriangleMesh(*mesh, material)
    shape.scale = original.scale
    shape.local_pose = original.local_pose
    return shape
