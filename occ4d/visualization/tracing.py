"""The ray caster. Lengths are in voxels, from the lowest corner of a volume."""

import numba
import numpy as np
from numpy.typing import NDArray

from occ4d.ops.cpu import helper, inlined, kernel
from occ4d.ops.traversal import enter_axis

Vector = tuple[float, float, float]

# Offsets from a pixel's centre, on a rotated grid, which best antialiases vertical and horizontal
# edges.
SAMPLES = ((-0.125, -0.375), (0.375, -0.125), (0.125, 0.375), (-0.375, 0.125))
AMBIENT = (0.62, 0.56, 0.7)  # on faces across x, y and z
DARKEST = 0.42  # fraction of the ambient light that reaches a closed corner
SEAM_WIDTH, SEAM_DEPTH = 0.09, 0.16  # the dark outline of each voxel face


@helper
def find_first_hit(
    labels: NDArray, free: int, start: Vector, ray: Vector
) -> tuple[float, int, int]:
    """Return the ray length, face axis and label where a ray enters its first occupied voxel.

    The length is infinite if there is none. No component of `ray` may be 0.
    """
    sizes, length, leaving, face = labels.shape, 0.0, np.inf, 2
    for axis in range(3):
        low, high = -start[axis] / ray[axis], (sizes[axis] - start[axis]) / ray[axis]
        if min(low, high) > length:
            length, face = min(low, high), axis
        leaving = min(leaving, max(low, high))
    if length >= leaving:
        return np.inf, face, free
    x, step_x, next_x, gap_x = enter_axis(start[0], ray[0], length, sizes[0])
    y, step_y, next_y, gap_y = enter_axis(start[1], ray[1], length, sizes[1])
    z, step_z, next_z, gap_z = enter_axis(start[2], ray[2], length, sizes[2])
    leaving -= 1e-6  # so that rounding never steps outside
    while length < leaving:
        # Unsigned indices skip the wraparound check.
        label = labels[np.uint64(x), np.uint64(y), np.uint64(z)]
        if label != free:
            return length, face, label
        if next_x <= next_y and next_x <= next_z:
            x, length, face, next_x = x + step_x, next_x, 0, next_x + gap_x
        elif next_y <= next_z:
            y, length, face, next_y = y + step_y, next_y, 1, next_y + gap_y
        else:
            z, length, face, next_z = z + step_z, next_z, 2, next_z + gap_z
    return np.inf, face, free


@inlined
def _advance_ray(start: Vector, ray: Vector, length: float) -> Vector:
    return start[0] + length * ray[0], start[1] + length * ray[1], start[2] + length * ray[2]


@helper
def _sample_light(light: NDArray, point: Vector, face: int, ray: Vector) -> tuple[float, float]:
    """Return the sky and sun light, interpolated between the four voxels in front of a face."""
    first, second = (face + 1) % 3, (face + 2) % 3
    strides = light.shape[2], 1, light.shape[1] * light.shape[2]
    u, v = point[first] + 0.5, point[second] + 0.5
    layer = int(point[face] + (0.5 if ray[face] > 0 else 1.5))
    offset = layer * strides[face] + int(u) * strides[first] + int(v) * strides[second]
    u, v, sky, sun = u - int(u), v - int(v), 0.0, 0.0
    for i in range(2):
        for j in range(2):
            weight = (u if i else 1 - u) * (v if j else 1 - v)
            index = 2 * (offset + i * strides[first] + j * strides[second])
            sky += weight * light.flat[index]
            sun += weight * light.flat[index + 1]
    return sky, sun


@kernel
def render(
    image: NDArray,
    rays: NDArray,
    eye: Vector,
    labels: NDArray,
    palette: NDArray,
    light: NDArray,
    sun: Vector,
    floor: float,
    car: NDArray,
    car_palette: NDArray,
    car_eye: Vector,
    car_scale: float,
) -> None:
    """Fill a (rows, columns, 3) image.

    Args:
        rays: (3, 3) from a pixel's (column, row, 1) to its ray, whose depth is 1.
        palette: (labels, 3) RGB. The last entry, for free space, is the floor's colour.
        light: (Z + 2, X + 2, Y + 2, 2) fractions of the sky and the sun, with a voxel of margin.
        sun: the direction to the sun, scaled by its intensity.
        floor: the height of a plane that receives the shadows where a ray meets no voxel.
        car, car_palette, car_eye: a second volume, whose voxels are `car_scale` of the first's.
    """
    free, pixel = len(palette) - 1, np.sqrt(rays[0, 0] ** 2 + rays[1, 0] ** 2)
    for row in numba.prange(image.shape[0]):
        for column in range(image.shape[1]):
            red = green = blue = 0.0
            for right, down in SAMPLES:
                u, v = column + right, row + down
                ray = (
                    (rays[0, 0] * u + rays[0, 1] * v + rays[0, 2]) or 1e-12,
                    (rays[1, 0] * u + rays[1, 1] * v + rays[1, 2]) or 1e-12,
                    (rays[2, 0] * u + rays[2, 1] * v + rays[2, 2]) or 1e-12,
                )
                length, face, label = find_first_hit(labels, free, eye, ray)
                to_car, car_face, part = find_first_hit(car, len(car_palette) - 1, car_eye, ray)
                # Half of the samples ignore occlusion of the car, so that it shows through
                # obstacles.
                on_car = to_car * car_scale < (np.inf if right * down > 0 else length)
                sky = sunlit = seam = 1.0
                if on_car:
                    face = car_face
                else:
                    if label == free:
                        length, face = (floor - eye[2]) / ray[2], 2
                    point = _advance_ray(eye, ray, length)
                    if label != free:
                        a, b = point[(face + 1) % 3], point[(face + 2) % 3]
                        if max(abs(a - int(a) - 0.5), abs(b - int(b) - 0.5)) > 0.5 - SEAM_WIDTH:
                            # Seams fade before they are fine enough to alias.
                            seam -= SEAM_DEPTH * min(max(0.3 / (pixel * length) - 1, 0), 1)
                    elif not (0 < point[0] < labels.shape[0] and 0 < point[1] < labels.shape[1]):
                        red, green, blue = red + 255, green + 255, blue + 255
                        continue
                    sky, sunlit = _sample_light(light, point, face, ray)
                facing = max(0.0, -sun[face] if ray[face] > 0 else sun[face])
                shade = seam * (AMBIENT[face] * (DARKEST + (1 - DARKEST) * sky) + facing * sunlit)
                red += shade * (car_palette[part, 0] if on_car else palette[label, 0])
                green += shade * (car_palette[part, 1] if on_car else palette[label, 1])
                blue += shade * (car_palette[part, 2] if on_car else palette[label, 2])
            image[row, column, 0] = min(red / len(SAMPLES), 255)
            image[row, column, 1] = min(green / len(SAMPLES), 255)
            image[row, column, 2] = min(blue / len(SAMPLES), 255)
