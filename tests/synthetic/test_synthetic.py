"""The demo world, checked mostly through its files and with geometry written here."""

import csv
import json
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from occ4d.datasets.readers.occ3d_classes import CLASSES
from occ4d.synthetic import generate_scene, write_world
from occ4d.synthetic.labels import iter_label_frames
from occ4d.synthetic.scene import Actor, Body, Solid, Terrain

FREE, ROAD, MANMADE, CAR = map(CLASSES.index, ("free", "driveable_surface", "manmade", "car"))
SIDEWALK, TERRAIN = map(CLASSES.index, ("sidewalk", "terrain"))
ORIGIN = np.array([-40, -40, -1])


def get_centres(mask):
    return ORIGIN + 0.4 * (np.argwhere(mask) + 0.5)


def move(pose, points):
    return points @ pose[:3, :3].T + pose[:3, 3]


def get_labels_at(semantics, points):
    index = np.floor((points - ORIGIN) / 0.4).astype(int)
    return semantics[tuple(index[((index >= 0) & (index < semantics.shape)).all(axis=1)].T)]


def parse_pose(frame):
    w, x, y, z = frame["ego_pose"]["rotation"]
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat([x, y, z, w]).as_matrix()
    pose[:3, 3] = frame["ego_pose"]["translation"]
    return pose


def compute_speeds(scene, poses):
    metres = np.linalg.norm(np.diff(poses[:, :2, 3], axis=0), axis=1)
    return 1e6 * metres / np.diff(scene.timestamps)


def compute_yaws(poses):
    return np.unwrap(np.arctan2(poses[:, 1, 0], poses[:, 0, 0]))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    out = tmp_path_factory.mktemp("world")
    write_world(out, train_scenes=1, val_scenes=4, parts=["occ3d"])
    return out


@pytest.fixture(scope="module")
def annotations(root):
    return json.loads((root / "annotations.json").read_text())


@pytest.fixture(scope="module")
def val(root, annotations):
    """Return each frame's written pose and semantics, for each val scene."""
    return [
        [
            (parse_pose(frame), np.load(root / frame["gt_path"])["semantics"])
            for frame in annotations["scene_infos"][name].values()
        ]
        for name in annotations["val_split"]
    ]


@pytest.fixture(scope="module")
def scenes():
    return [generate_scene(0, "val", index) for index in range(12)]


@pytest.fixture(scope="module")
def varied_scenes():
    return [generate_scene(0, "val", index, traffic="varied") for index in range(6)]


def test_annotations_have_the_occ3d_layout(annotations):
    assert annotations["release"] == "v1.0-demo"
    assert annotations["synthetic"] == {"seed": 0, "train_scenes": 1, "val_scenes": 4, "frames": 40}
    assert annotations["train_split"] == ["demo-train-0000"]
    assert annotations["val_split"] == [f"demo-val-000{index}" for index in range(4)]
    for name, scene in annotations["scene_infos"].items():
        tokens, frames = list(scene), list(scene.values())
        assert all(re.fullmatch("[0-9a-f]{32}", token) for token in tokens)
        assert [f["prev"] for f in frames] == ["", *tokens[:-1]]
        assert [f["next"] for f in frames] == [*tokens[1:], ""]
        assert [f["gt_path"] for f in frames] == [f"gts/{name}/{t}/labels.npz" for t in tokens]
        assert all(isinstance(f["timestamp"], str) for f in frames)
        periods = np.diff([int(f["timestamp"]) for f in frames])
        assert np.abs(periods - 500_000).max() < 60_000 and periods.std() > 0
        assert np.linalg.norm(frames[0]["ego_pose"]["translation"]) > 300


def test_arrays_and_masks(root):
    for path in sorted(root.glob("gts/*/*/labels.npz"))[::25]:
        arrays = dict(np.load(path))
        assert list(arrays) == ["semantics", "mask_lidar", "mask_camera"]
        assert all(a.dtype == np.uint8 and a.shape == (200, 200, 16) for a in arrays.values())
        semantics, lidar, camera = arrays.values()
        assert lidar.max() == camera.max() == 1
        assert lidar[semantics != FREE].all() and (camera <= lidar).all()
        assert not lidar[95:105, 95:105, :2].any()  # under the road
        assert semantics[100, 100].tolist() == [FREE, FREE, ROAD] + [FREE] * 13


def test_splits_have_no_common_token_or_town(annotations):
    infos = annotations["scene_infos"].values()
    assert len({token for scene in infos for token in scene}) == 5 * 40
    train, val = (generate_scene(0, split, 0, frames=2) for split in ("train", "val"))
    assert not set(train.solids) & set(val.solids)


def test_labels_are_mostly_free_and_contain_every_class(val):
    counts = sum(np.bincount(s.ravel(), minlength=18) for scene in val for _, s in scene[::4])
    assert 0.93 < counts[FREE] / counts.sum() < 0.97
    assert counts.min() > 200


def test_static_voxels_line_up_under_the_written_poses(val):
    warped, copied = [], []
    for scene in val:
        for (world_from_now, now), (world_from_later, later) in pairwise(scene[::6]):
            later_from_now = np.linalg.inv(world_from_later) @ world_from_now
            if np.linalg.norm(later_from_now[:3, 3]) > 5:
                walls = get_centres(now == MANMADE)
                warped.append(get_labels_at(later, move(later_from_now, walls)) == MANMADE)
                copied.append(get_labels_at(later, walls) == MANMADE)
    assert np.concatenate(warped).mean() > 0.65
    assert np.concatenate(copied).mean() < 0.3


def test_car_voxels_lie_in_the_boxes_of_their_frame(val, scenes):
    def is_in_box(points, scene, frame):
        inside = np.zeros(len(points), dtype=bool)
        for actor in (a for a in scene.actors if a.body.label == "car"):
            box_from_world = np.linalg.inv(scene.world_from_town @ actor.town_from_actor[frame])
            half = np.array(actor.body.size) / 2
            inside |= (abs(move(box_from_world, points) - (0, 0, half[2])) < half + 0.4).all(axis=1)
        return inside

    now, stale = [], []
    for frames, scene in zip(val, scenes, strict=False):
        for frame in (10, 20, 30):
            world_from_ego, semantics = frames[frame]
            points = move(world_from_ego, get_centres(semantics == CAR))
            now.append(is_in_box(points, scene, frame))
            stale.append(is_in_box(points, scene, frame - 6))
    assert np.concatenate(now).mean() > 0.999
    assert 0.2 < np.concatenate(stale).mean() < 0.9  # some are parked, and some have moved


def test_hidden_surfaces_are_absent(scenes):
    """A straight drive along y = 0, with a long wall on the left and an open view on the right."""
    town_from_ego = np.tile(np.eye(4), (21, 1, 1))
    town_from_ego[:, 0, 3] = np.linspace(-30, 30, 21)
    car = Body("car", (4, 2, 1.5), (Solid("car", (0, 0, 0.75), (4, 2, 1.5)),))
    spots = np.tile(np.eye(4), (2, 21, 1, 1))
    spots[:, :, 1, 3] = [[14], [-5]]
    scene = replace(
        scenes[0],
        town_from_ego=town_from_ego,
        terrain=Terrain(np.ones((1, 2)), np.zeros(1), np.zeros(1)),
        ground_class=lambda xy: np.full(len(xy), ROAD),
        solids=(Solid("manmade", (0, 9.2, 3), (200, 2, 6)),),
        actors=tuple(Actor(car, poses) for poses in spots),
    )
    frame = list(iter_label_frames(scene))[10]
    semantics = frame["semantics"]
    assert get_centres(semantics != FREE)[:, 1].max() < 8.8  # the wall's front, and nothing behind
    assert (semantics[75:125, 120, 3:] == MANMADE).mean() > 0.9
    assert not frame["mask_lidar"][:, 126:].any() and frame["mask_lidar"][80:120, 95:115, 3:].all()
    assert (semantics == CAR).sum() > 100
    assert (semantics[97:103, 86:89, 3:5] == FREE).all()  # the car is hollow
    behind_car = np.s_[98:102, 78:82, 2]
    assert frame["mask_lidar"][behind_car].all() and not frame["mask_camera"][behind_car].any()
    near, far = ((semantics[75:125, y : y + 10, 2] == ROAD).mean() for y in (95, 25))
    assert near > 0.98 and 0 < far < 0.5


def test_the_ego_drives_as_in_nuscenes(scenes):
    speed = np.array([compute_speeds(scene, scene.town_from_ego) for scene in scenes])
    assert 4 < speed.mean() < 7 and 9 < speed.max() < 13.5
    assert 0.05 < (speed < 0.2).mean() < 0.3
    assert np.abs(np.diff(speed)).max() / 0.5 < 4
    assert max(np.ptp(compute_yaws(scene.town_from_ego)) for scene in scenes) > np.radians(70)
    rotations = [Rotation.from_matrix(scene.town_from_ego[:, :3, :3]) for scene in scenes]
    tilts = np.abs([(r[:-6].inv() * r[6:]).as_euler("ZYX", degrees=True)[:, 1:] for r in rotations])
    assert 0.5 < tilts.max() < 3  # two real drives reach 3.0 degrees in 3 s


@pytest.mark.parametrize("label", ["car", "truck", "bicycle", "pedestrian"])
def test_actors_stand_turn_brake_and_pull_away(scenes, label):
    tracks = [(s, a.town_from_actor) for s in scenes for a in s.actors if a.body.label == label]
    speed = np.array([compute_speeds(*track) for track in tracks])
    has_moved = np.maximum.accumulate(speed > 0.8, axis=1)
    has_stood = np.maximum.accumulate(speed < 0.05, axis=1)
    assert (speed.max(axis=1) == 0).any()
    assert (has_moved & (speed < 0.05)).any() and (has_stood & (speed > 0.8)).any()
    assert max(np.ptp(compute_yaws(poses)) for _, poses in tracks) > np.radians(70)
    for _, poses in tracks:
        step = np.diff(poses[:, :3, 3], axis=0)
        assert ((step * poses[1:, :3, 0]).sum(axis=1) >= 0.6 * np.linalg.norm(step, axis=1)).all()


def test_maps_agree_with_the_ground_voxels(root, annotations, val):
    with (root / "maps/maps.csv").open() as file:
        placements = {row.pop("scene"): row for row in csv.DictReader(file)}
    assert list(placements) == annotations["train_split"] + annotations["val_split"]
    counts = np.zeros((len(CLASSES), 6))
    for name, frames in zip(annotations["val_split"], val, strict=True):
        x, y, resolution = map(float, placements[name].values())
        values = np.array(Image.open(root / f"maps/{name}.png"))
        assert resolution == 3
        for world_from_ego, semantics in frames[::13]:
            is_ground = np.isin(semantics, (ROAD, SIDEWALK, TERRAIN))
            xy = move(world_from_ego, get_centres(is_ground))[:, :2]
            rows, columns = ((xy - (x, y)) * resolution).astype(int).T
            np.add.at(counts, (semantics[is_ground], values[rows, columns]), 1)
    assert (counts[ROAD, [1, 3, 4, 5]] > 0.9 * counts[:, [1, 3, 4, 5]].sum(axis=0)).all()
    assert counts[SIDEWALK, 2] > 0.9 * counts[:, 2].sum()
    assert counts[TERRAIN, 0] > 0.9 * counts[:, 0].sum()


def test_varied_traffic_has_wider_distributions(scenes, varied_scenes):
    def measure(scenes):
        cars = [(s, a) for s in scenes for a in s.actors if a.body.label == "car"]
        people = [(s, a) for s in scenes for a in s.actors if a.body.label == "pedestrian"]
        lane_change_count = 0
        for scene, actor in cars:
            poses = actor.town_from_actor
            is_straight = np.ptp(compute_yaws(poses)) < np.radians(60)
            lane_change_count += is_straight and (scene.map_value(poses[:, :2, 3]) == 5).any()
        return dict(
            top_speed=max(compute_speeds(s, a.town_from_actor).max() for s, a in cars),
            running_speed=max(compute_speeds(s, a.town_from_actor).max() for s, a in people),
            length_range=np.ptp([actor.body.size[0] for _, actor in cars]),
            lane_change_count=lane_change_count,
            parked_fraction=np.mean([not np.ptp(a.town_from_actor[:, 0, 3]) for _, a in cars]),
        )

    regular, varied = measure(scenes), measure(varied_scenes)
    assert regular["top_speed"] < 13.5 < 14 < varied["top_speed"] < 21
    assert regular["running_speed"] < 2 < 2.5 < varied["running_speed"] < 4.2
    assert varied["length_range"] > 2 * regular["length_range"]
    assert varied["lane_change_count"] > regular["lane_change_count"]
    assert 0.5 < varied["parked_fraction"] < 0.9


@pytest.mark.parametrize("fixture", ["scenes", "varied_scenes"])
def test_vehicles_stay_on_the_road_and_hit_nothing(request, fixture):
    scenes = request.getfixturevalue(fixture)
    outline = np.array([(x, y, 0) for x in np.linspace(-0.5, 0.5, 7) for y in (-0.45, 0, 0.45)])
    ego_from_box = np.eye(4)
    ego_from_box[0, 3] = 1.4
    for scene in scenes:
        ego = Actor(Body("car", (4.1, 1.8, 1.5), ()), scene.town_from_ego @ ego_from_box)
        actors = [ego, *scene.actors]
        poses = np.stack([actor.town_from_actor for actor in actors])
        sizes = np.array([actor.body.size for actor in actors])
        for i, actor in enumerate(actors):
            if actor.body.label == "pedestrian" or not np.ptp(poses[i, :, 0, 3]):
                continue
            assert (scene.ground_class(poses[i, :, :2, 3]) == ROAD).all()
            close = np.linalg.norm(poses[..., 3] - poses[i, ..., 3], axis=-1) < 13
            close[i] = False
            other, frame = np.nonzero(close)
            other_from_actor = np.linalg.inv(poses[other, frame]) @ poses[i, frame]
            points = (
                other_from_actor[:, :2, :3] @ (outline * sizes[i]).T + other_from_actor[:, :2, 3:]
            )
            assert not (np.abs(points) < sizes[other, :2, None] / 2).all(axis=1).any()


def test_a_seed_gives_the_world_of_release_0_3_0():
    """The manual's synthetic scores are of that world."""
    scenes = [generate_scene(0, "val", index) for index in (0, 1)]
    positions = [(scene.world_from_town @ scene.town_from_ego[-1])[:3, 3] for scene in scenes]
    expected = [[2028.3, 711.59, -1.67], [1782.47, 2456.19, -2.42]]
    np.testing.assert_allclose(positions, expected, atol=0.01)
