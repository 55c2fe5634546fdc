"""GAST-VP: exact geometry at full resolution, and small networks for motion and completion."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from occ4d.errors import Occ4dError
from occ4d.geometry.poses import transform_map
from occ4d.models.class_embedding import ClassEmbedding
from occ4d.models.execution import compilable, in_full_precision, replayable
from occ4d.models.forecaster import OccupancyForecaster
from occ4d.models.movable import adapt_movable_labels, check_movable_labels
from occ4d.models.stages import build_stage, check_stride
from occ4d.registry import MODELS
from occ4d.structures import Forecast, Observation, OccupancySample
from occ4d.tracking.motion import count_periods
from occ4d.tracking.padded import TRACKING, PaddedTracker
from occ4d_gastvp.context import compute_completion_loss
from occ4d_gastvp.fused import FusedCandidates, FusedPrior, fits_kernels
from occ4d_gastvp.kernel_check import VOXEL_STAGES
from occ4d_gastvp.object_modes import ObjectModes
from occ4d_gastvp.prior import Candidates, MapVoxels, Outlook, VoxelPrior
from occ4d_gastvp.window import TIME_CODE_SIZE, Horizons, MapCrop, Movement, Window

CODE_SIZE = TIME_CODE_SIZE + 2  # plus the ego's displacement and the history's disagreement


@dataclass(frozen=True)
class Encoding:
    """The features of a window that are independent of the ego's future path."""

    window: Window
    prior: VoxelPrior
    disagreement: Tensor
    scene: Tensor | None
    movement: Movement | None
    map_voxels: MapVoxels | None


@MODELS.register_module()
class GASTVP(OccupancyForecaster):
    """Warp every history voxel into the future, move the objects, and score the evidence.

    Args:
        movable: the classes whose voxels `motion` moves.
        encoder, context: the bird's-eye network; both may be None.
        motion, ego_modes: may be None. Without `ego_modes`, `trajectory` must be `true`.
        reads_map: use a raster map, for motion and for space that comes into range.
        reads_disagreement: tell `trust` how well the last two frames agree.
        supervised_windows: how many windows of a batch train the voxel stages, starting from the
            one with the most objects; all by default. Every window trains the motion.
        supervised_frames: how many random future frames of such a window do; all by default.
    """

    FREE_SETTINGS = frozenset(
        {"layout.future", "per_class", "context_dropout", "supervised_windows", "supervised_frames"}
    )
    RETIRED_SETTINGS = frozenset({"predicted_share"})
    TEST_SETTINGS = OccupancyForecaster.TEST_SETTINGS | {"trajectory", "trust.min_probability"}
    CLASS_WEIGHTS = (
        *("embedding.", "context.complete.", "motion.classes."),
        *("motion.road.to_channels.", "trust.by_class", "trust.by_map_value", "trust.overlaps"),
    )
    ANY_HORIZON = IGNORES_PATH = True
    DATA_SETTINGS = (*OccupancyForecaster.DATA_SETTINGS, "movable")
    is_movable: Tensor

    adapt_config = staticmethod(adapt_movable_labels)

    def __init__(
        self,
        trust: dict,
        movable: Sequence[int] = (),
        encoder: dict | None = None,
        context: dict | None = None,
        motion: dict | None = None,
        ego_modes: dict | None = None,
        channels: int = 64,
        embedding_width: int = 4,
        reads_map: bool = False,
        reads_disagreement: bool = False,
        supervised_windows: int | None = None,
        supervised_frames: int | None = None,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        layout, self.reads_map, self.reads_disagreement = self.layout, reads_map, reads_disagreement
        self.supervised_windows, self.supervised_frames = supervised_windows, supervised_frames
        if (encoder is None) != (context is None):
            raise Occ4dError(
                "model.encoder and model.context require each other. Keep or drop both."
            )
        if self.trajectory == "command" or (self.trajectory == "predicted" and not ego_modes):
            raise Occ4dError(
                f"model.trajectory is {self.trajectory!r}. GAST-VP supports true, or predicted "
                "if model.ego_modes is set."
            )
        check_movable_labels(movable, layout)
        is_movable = torch.tensor([label in movable for label in range(layout.num_classes)])
        self.register_buffer("is_movable", is_movable, persistent=False)

        self.embedding = encoder and ClassEmbedding(layout.num_classes, embedding_width)
        column_channels = layout.grid.shape[2] * embedding_width
        self.encoder = build_stage(encoder, column_channels=column_channels, channels=channels)
        sizes = dict(layout=layout, code_size=CODE_SIZE)
        self.context = build_stage(context, channels=channels, **sizes)
        inputs = dict(movable=movable) | (dict(reads_map=True) if reads_map else {})
        motion = motion if movable and layout.history > 1 else None
        self.motion = build_stage(motion, layout=layout, **inputs)
        self.ego_modes = build_stage(ego_modes, layout=layout)
        self.trust = build_stage(trust, channels=channels if context else 0, **sizes, **inputs)
        self.capacity = math.prod(layout.grid.shape) // 2  # a GPU's candidates for each frame
        self.predicts_path = self.ego_modes is not None
        if self.encoder is not None:
            check_stride(self.encoder.stride, layout)

    def get_input_names(self) -> set[str]:
        map_inputs = {"raster_map", "pixel_from_present"} if self.reads_map else set()
        return super().get_input_names() | map_inputs

    def split_windows(self, observation: Observation) -> Iterator[Window]:
        if observation.times is None:
            raise Occ4dError("GAST-VP needs the frames' times. Give `times` with the inputs.")
        maps: Any = observation.raster_map, observation.pixel_from_present
        if self.reads_map and maps[0] is None:
            raise Occ4dError("model.reads_map needs LoadMap in every data set's pipeline. Add it.")
        history = self.layout.history
        for index, times in enumerate(observation.times):
            periods = count_periods(times, history)
            yield Window(
                observation.occupancy[index],
                observation.present_from_past[index],
                -periods[:history],
                Horizons(times[history:], periods[history:]),
                MapCrop(maps[0][index], maps[1][index]) if self.reads_map else None,
            )

    def encode_window(
        self, window: Window, movement: Movement | None, prior_type: type[VoxelPrior] = VoxelPrior
    ) -> Encoding:
        poses, scene = window.present_from_past, None
        prior = prior_type(window.occupancy, poses, self.layout, self.is_movable)
        if self.encoder is not None:
            latents = self.encode_past(window.occupancy[None])[0]
            scene = self.context.encode(latents.movedim(-1, 1), poses)
        disagreement = poses.new_zeros(())
        if self.reads_disagreement:
            disagreement = 4 * prior.measure_disagreement() - 1
        map_voxels = None
        if window.raster_map is not None:
            present_values = window.raster_map.look_up(self._compute_column_centres(poses.device))
            map_voxels = prior.find_map_voxels(present_values)
        return Encoding(window, prior, disagreement, scene, movement, map_voxels)

    def _compute_column_centres(self, device: torch.device) -> Tensor:
        rows, columns, _ = self.layout.grid.shape
        return self.layout.grid.compute_cell_centres(rows, columns, device)

    @compilable
    def encode(self, occupancy: Tensor) -> Tensor:
        """Encode (B, T, X, Y, Z) labels into (B, T, h, w, C) latents."""
        return self.encoder(occupancy, self.embedding).movedim(2, -1)

    @in_full_precision
    def predict_movement(self, window: Window, *options: Any) -> Movement | None:
        return None if self.motion is None else self.motion(window, *options)

    @in_full_precision
    def predict_paths(self, window: Window) -> tuple[Any, Tensor]:
        return self.ego_modes(window.present_from_past, window.ages, window.horizons)

    def build_outlook(self, past: Encoding, poses: Tensor, frames: list[int] | slice) -> Outlook:
        """Run the dense stages for the future `frames`, of which there are (F, 4, 4) `poses`."""
        travel = poses[:, :2, 3].square().sum(-1).sqrt().log1p() - 1
        extras = torch.stack([travel, past.disagreement.expand_as(travel)], dim=1)
        codes = torch.cat([past.window.horizons.encode_time(), extras], dim=1)[frames]
        poses, maps, completion, map_values = poses[frames], None, None, None
        if past.scene is not None:
            maps = self.context(past.scene, poses, codes)
            completion = self.context.predict_completion(maps) if self.context.complete else None
        if (raster_map := past.window.raster_map) is not None:
            centres = transform_map(poses, self._compute_column_centres(poses.device))
            map_values = raster_map.look_up(centres).contiguous()
        distance_outside = past.prior.compute_distance_outside(poses)
        return Outlook(poses, codes, distance_outside, maps, completion, map_values)

    def gather_candidates(self, past: Encoding, outlook: Outlook, frame: int) -> Candidates:
        """Return the candidates of one future `frame`, from its `outlook`."""
        prior, is_unobserved, completed = past.prior, outlook.find_unobserved(), []
        if (logits := outlook.completion_logits) is not None:
            completed.append(prior.build_completed_points(logits.detach(), is_unobserved))
        if outlook.map_values is not None and past.map_voxels is not None:
            completed.append(past.map_voxels.build_points(outlook.map_values, is_unobserved))
        moved = [] if past.movement is None else past.movement.build_evidence(frame)
        evidence = prior.gather(outlook.poses, moved, completed, self.tuned)
        return Candidates(evidence, prior.pool_evidence(evidence, self.tuned), outlook)

    def look_along_path(self, past: Encoding, poses: Tensor | None) -> tuple[Outlook, dict]:
        """Return the outlook along (F, 4, 4) `poses`, or if None along the most likely path.

        Also return the fields of `Forecast` that describe the predicted paths.
        """
        modes: dict[str, Any] = {}
        if self.ego_modes is not None:
            paths, logits = self.predict_paths(past.window)
            modes = dict(paths=paths[None], path_probabilities=logits.softmax(0)[None])
            modes["present_from_future"] = paths.index_select(0, logits.argmax()[None])
        # The scene does not depend on the ego's path, so the mixture over all paths, expressed in
        # the most likely one's frames, is the forecast along that path.
        poses = modes["present_from_future"][0] if poses is None else poses
        return self.build_outlook(past, poses, slice(None)), modes

    def decode(self, past: Encoding, poses: Tensor | None) -> Forecast:
        """Forecast one window, one frame at a time."""
        (outlook, modes), frames = self.look_along_path(past, poses), []
        for frame, pose in enumerate(outlook.poses):
            candidates = self.gather_candidates(past, outlook.get_frame(frame), frame)
            probabilities = self.trust(candidates).sigmoid()
            labels, occupancy = self.trust.decide(candidates.evidence, probabilities)
            if past.movement is not None:
                labels = past.movement.draw(labels, frame, pose)
            frames.append((labels, occupancy))
        labels, occupancy = (torch.stack(parts)[None] for parts in zip(*frames, strict=True))
        return Forecast(labels, probabilities=occupancy if self.probabilities else None, **modes)

    def forecast(self, observation: Observation) -> Forecast:
        if not self.supports_kernels(observation.occupancy):
            return Forecast.join(
                [
                    self.decode(self.encode_window(window, self.predict_movement(window)), poses)
                    for window, poses in self._pair_with_paths(observation)
                ]
            )
        while True:
            forecast, row_count = self.forecast_fused(observation)
            if (required_capacity := int(row_count)) <= self.capacity:
                return forecast
            self.capacity = 2 * required_capacity

    def supports_kernels(self, occupancy: Tensor) -> bool:
        return (
            self.tuned
            and not torch.is_grad_enabled()
            and fits_kernels(self.layout, self.trust)
            and (self.motion is None or type(self.motion) is ObjectModes)
            and TRACKING.supports(occupancy)
            and VOXEL_STAGES.supports(occupancy)
        )

    @replayable
    def forecast_fused(self, observation: Observation) -> tuple[Forecast, Tensor]:
        """Return the forecast, and the `capacity` that it needs in order to be valid."""
        forecasts, row_counts = [], []
        for window, poses in self._pair_with_paths(observation):
            movement = self.predict_movement(window, PaddedTracker)
            past = self.encode_window(window, movement, FusedPrior)
            outlook, modes = self.look_along_path(past, poses)
            candidates = FusedCandidates(
                past.prior, outlook, movement, past.map_voxels, self.capacity
            )
            labels, occupancy = candidates.decide(self.trust, self.probabilities)
            occupancy = None if occupancy is None else occupancy[None]
            forecasts.append(Forecast(labels[None], probabilities=occupancy, **modes))
            row_counts.append(candidates.row_counts)
        return Forecast.join(forecasts), torch.cat(row_counts).max()

    def _pair_with_paths(self, observation: Observation) -> Iterator[tuple[Window, Tensor | None]]:
        poses = observation.present_from_future
        for index, window in enumerate(self.split_windows(observation)):
            yield window, None if poses is None else poses[index]

    def forecast_paths(self, observation: Observation, paths: Tensor) -> Iterator[Forecast]:
        if self.supports_kernels(observation.occupancy):  # each path replays one graph
            return super().forecast_paths(observation, paths)
        (window,) = self.split_windows(observation)
        past = self.encode_window(window, self.predict_movement(window))
        return (self.decode(past, path) for path in paths)

    def loss(self, observation: Observation, samples: list[OccupancySample]) -> dict[str, Tensor]:
        terms, supervised = defaultdict(list), list(range(len(samples)))
        if self.supervised_windows:
            counts = self.is_movable[observation.occupancy[:, -1, ::2, ::2].int()].sum((1, 2, 3))
            supervised = counts.argsort(descending=True, stable=True)[
                : self.supervised_windows
            ].tolist()
        for index, window in enumerate(self.split_windows(observation)):
            sample, movement = samples[index], self.predict_movement(window)
            if movement is not None:
                with self.disable_autocast():
                    terms["loss_motion"].append(movement.compute_loss(sample))
            if self.ego_modes is not None:
                error = self.ego_modes.loss(*self.predict_paths(window), sample.gt_poses)
                # In a rotated window the vehicle appears to move sideways.
                terms["loss_paths"].append(0 * error if sample.get("turned", False) else error)
            if index not in supervised:
                continue
            frames = torch.randperm(len(sample.gt_future))[: self.supervised_frames].tolist()
            past = self.encode_window(window, movement)
            outlooks = self.build_outlook(past, sample.gt_poses, frames)
            for position, frame in enumerate(frames):
                outlook, truth = outlooks.get_frame(position), sample.gt_future[frame]
                candidates = self.gather_candidates(past, outlook, frame)
                terms["loss_trust"].append(self.trust.loss(candidates, truth))
                if (logits := outlook.completion_logits) is not None:
                    terms["loss_completion"].append(
                        compute_completion_loss(logits, truth, outlook.find_unobserved())
                    )
        return {name: torch.stack(values).mean() for name, values in terms.items()}
