"""The grid, classes and frame rate of Occ3D-nuScenes."""

from occ4d.geometry.grid import Grid

GRID = Grid(shape=(200, 200, 16), voxel_size=0.4, origin=(-40.0, -40.0, -1.0))
FRAME_PERIOD = 0.5  # seconds
LIDAR = (0.986, 0.0, 1.84)  # its position in the ego frame, in metres

# In label order, with the customary RGB colours. Free space is always the last class.
COLOURS = {
    "others": (0, 0, 0),
    "barrier": (255, 120, 50),
    "bicycle": (255, 192, 203),
    "bus": (255, 255, 0),
    "car": (0, 150, 245),
    "construction_vehicle": (0, 255, 255),
    "motorcycle": (255, 127, 0),
    "pedestrian": (255, 0, 0),
    "traffic_cone": (255, 240, 150),
    "trailer": (135, 60, 0),
    "truck": (160, 32, 240),
    "driveable_surface": (255, 0, 255),
    "other_flat": (139, 137, 137),
    "sidewalk": (75, 0, 75),
    "terrain": (150, 240, 80),
    "manmade": (230, 230, 250),
    "vegetation": (0, 175, 0),
    "free": (255, 255, 255),
}
CLASSES = tuple(COLOURS)
MOVABLE = (
    *("bicycle", "bus", "car", "construction_vehicle"),
    *("motorcycle", "pedestrian", "trailer", "truck"),
)
