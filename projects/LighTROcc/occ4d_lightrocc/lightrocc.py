"""LighTROcc, stage by stage as in the paper's figure."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occ4d.errors import Occ4dError
from occ4d.geometry.cameras import Cameras
from occ4d.geometry.grid import Grid
from occ4d.instances import Instances, Masks
from occ4d.models.camera_forecaster import CameraForecaster
from occ4d.models.execution import compilable, in_full_precision, replayable
from occ4d.ops.gpu import download, upload
from occ4d.ops.rasteriser import Gaussians, list_voxels, prepare_mixtures
from occ4d.registry import MODELS
from occ4d.structures import Forecast, InstanceSample, Views
from occ4d_lightrocc.heads import accumulate_positions, get_last_step
from occ4d_lightrocc.path_edits import PathEdits
from occ4d_lightrocc.targets import Queries, Targets

MOTIONS = ("learned", "constant-velocity", "static")
DEFAULT_DEPTH_RANGE = (2.0, 58.0)  # metres, in the shipped configs
TYPICAL_INSTANCE_COUNT = 30


@MODELS.register_module()
class LighTROcc(CameraForecaster):
    """Instance queries attend to the cameras, are lifted to 3D, and predict shape and motion.

    Args:
        motion: one of `MOTIONS`. The last two replace the trajectory head's forecast.
        min_confidence, max_instances: which queries become instances.
        min_occupancy: the probability above which a voxel is occupied.
        extra_losses, refinement, static_mode, rescoring: the fork's additions to the paper.
    """

    TEST_SETTINGS = CameraForecaster.TEST_SETTINGS | {
        "motion",
        "min_confidence",
        "max_instances",
        "min_occupancy",
        "rescoring.weights",
    }
    FREE_SETTINGS = frozenset({"pretrained", "matcher", "criterion", "extra_losses"})
    explain = False  # whether samples get `pred_attention`, for visualization

    @classmethod
    def adapt_config(cls, config: Any, default: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        lifting = config.get("lifting") or {}
        if tuple(lifting.get("depth_range", ())) == DEFAULT_DEPTH_RANGE:
            scale = Grid(**config.layout.grid).max_distance / Grid(**default["grid"]).max_distance
            lifting["depth_range"] = tuple(round(depth * scale, 2) for depth in DEFAULT_DEPTH_RANGE)

    def __init__(
        self,
        channels: int,
        encoder: dict,
        embedding: dict,
        decoder: dict,
        lifting: dict,
        confidence_head: dict,
        shape_head: dict,
        trajectory_head: dict,
        matcher: dict,
        criterion: dict,
        motion: str = "learned",
        min_confidence: float = 0.9,
        max_instances: int = 50,
        min_occupancy: float = 0.75,
        extra_losses: dict | None = None,
        refinement: dict | None = None,
        static_mode: dict | None = None,
        rescoring: dict | None = None,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        if motion not in MOTIONS:
            raise Occ4dError(f"model.motion is {motion!r}. Use {', '.join(MOTIONS)}.")
        if not 0 < min_occupancy < 1:
            raise Occ4dError(f"model.min_occupancy is {min_occupancy}. Keep it between 0 and 1.")
        self.motion, self.min_occupancy = motion, min_occupancy
        self.min_confidence, self.max_instances = min_confidence, max_instances
        self.teacher_forcing, self.epoch, self.iteration = 0.0, 1, 0  # set by `TeacherForcingHook`

        def build(config: dict, **defaults: Any) -> Any:
            return MODELS.build(config, default_args=dict(defaults, channels=channels))

        grid, history, future = self.layout.grid, self.layout.history, self.layout.future
        self.encoder = build(encoder)
        self.embedding = build(embedding, cameras=len(self.layout.cameras), history=history)
        self.decoder = build(decoder)
        self.lifting = build(lifting, grid=grid)
        self.confidence_head = build(confidence_head)
        self.shape_head = build(shape_head)
        self.trajectory_head = build(trajectory_head, history=history, future=future)
        self.matcher = MODELS.build(dict(matcher, grid=grid))
        self.criterion = MODELS.build(
            dict(criterion, grid=grid, depth_range=self.lifting.depth_range)
        )

        self.extra_losses = _build_optional("extra_losses", extra_losses)
        sizes = dict(channels=channels, inputs=self.trajectory_head.inputs, future=future)
        self.path_edits = PathEdits(
            _build_optional("refinement", refinement, **sizes),
            _build_optional("static_mode", static_mode, **sizes),
        )
        depths = getattr(self.lifting, "depths", None)
        self.rescoring = _build_optional("rescoring", rescoring, depths=depths)

    def prepare_untrained_benchmark(self) -> None:
        # With random weights, no query reaches the threshold.
        self.min_confidence, self.max_instances = 0, TYPICAL_INSTANCE_COUNT

    @property
    def tuned_on_val(self) -> bool:  # type: ignore[override]
        return self.rescoring is not None and any(self.rescoring.weights)

    def forecast(self, views: Views, samples: list[InstanceSample]) -> None:
        queries = self.compute_queries(views)
        for index, forecast in enumerate(self.rasterise(self.predict(queries))):
            samples[index].set_data(forecast.to_sample_fields())
            if self.explain:
                samples[index].pred_attention = _collect_attention(
                    queries[index], views, index, samples[index]
                )

    def compute_queries(self, views: Views) -> Queries:
        return self.attend(self.encode_past(views), views)

    @compilable
    def attend(self, features: Tensor, views: Views) -> Queries:
        states, attention, mixed = self.decoder(
            self.embedding(features, views), None if views.complete else views.cameras.valid
        )
        return self.read(states, attention, mixed, views)

    @in_full_precision
    def read(
        self,
        states: Tensor,
        attention: Tensor,
        mixed: Tensor,
        views: Views,
        rough_depths: Tensor | None = None,
    ) -> Queries:
        """Lift the decoder's queries to 3D, and predict their confidence."""
        centres, depth_logits = self.lifting(states, attention, views.cameras, rough_depths)
        present_depth = None if depth_logits is None else depth_logits[:, -1]
        confidence = self.confidence_head(states)
        return Queries(
            states, attention[:, -1], centres.transpose(1, 2), present_depth, confidence, mixed
        )

    @replayable
    @in_full_precision
    def predict(self, queries: Queries) -> dict[str, Tensor]:
        """Return all queries' (B, Q) `scores`, (B, Q, 1 + F, 3) `centres` and Gaussians."""
        observed = queries.compute_observed_steps()
        features = self.trajectory_head.build_features(queries.states, observed)
        steps = self.path_edits(features, self.predict_steps(features, observed))
        if self.motion == "static":
            steps = torch.zeros_like(steps)
        elif self.motion == "constant-velocity":
            steps = get_last_step(observed).expand_as(steps)
        paths = accumulate_positions(queries.centres[:, :, -1], steps)
        logits = self.rescoring(queries) if self.rescoring else queries.confidence_logits
        shapes = self.shape_head(queries.states[:, -1])
        return dict(scores=logits.softmax(-1)[..., 1], centres=paths, **shapes.to_dict())

    def predict_steps(self, features: Tensor, observed: Tensor) -> Tensor:
        """Return (..., F, 2) steps from the trajectory head's features and the observed steps."""
        return self.trajectory_head(features)

    @torch.no_grad()
    @in_full_precision
    def rasterise(self, outputs: Mapping[str, Tensor]) -> list[Forecast]:
        """Turn the confident queries of `predict` into each window's instances."""
        grid, forecasts = self.layout.grid, []
        for window in zip(*outputs.values(), strict=True):
            tensors, terms, windows = self.select_instances(*window)
            voxels, counts = list_voxels(terms, windows, grid.shape, self.min_occupancy, self.tuned)
            all_scores, all_centres, ids, scores, paths, *gaussians = download(tensors)
            count = (scores > np.float32(self.min_confidence)).sum()
            masks = Masks(voxels, counts.reshape(paths.shape[:2])[:count])
            instances = Instances(
                ids[:count].astype(np.int64), scores[:count], paths[:count], masks
            )
            shapes = {
                field.name: x[:count] for field, x in zip(fields(Gaussians), gaussians, strict=True)
            }
            queries = dict(scores=all_scores, centres=all_centres)
            forecasts.append(Forecast(instances=instances, gaussians=shapes, queries=queries))
        return forecasts

    @replayable
    def select_instances(
        self, scores: Tensor, paths: Tensor, *gaussians: Tensor
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return one window's fp32 outputs, and the prepared mixtures of its best queries.

        Shapes are fixed: a query below `min_confidence` only gets an empty window.
        """
        best = scores.argsort(descending=True, stable=True)[: self.max_instances]
        shapes, best_paths = Gaussians(*gaussians)[best], paths[best]
        terms, windows = prepare_mixtures(
            shapes.translate(best_paths), self.layout.grid, self.min_occupancy
        )
        is_kept = (scores[best] > self.min_confidence)[:, None, None]
        windows = (windows.unflatten(0, best_paths.shape[:2]) * is_kept).flatten(0, 1)
        tensors = scores, paths[:, 0], best.float(), scores[best], best_paths
        return [*tensors, *shapes.to_dict().values()], terms, windows

    def graph(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run `predict` on named tensors, for export."""
        return self.predict(self.compute_queries(self.build_views(inputs)))

    def graph_voxels(self, outputs: Mapping[str, Tensor]) -> Masks:
        (forecast,) = self.rasterise(outputs)
        assert forecast.instances is not None
        return forecast.instances.masks

    def loss(self, views: Views, samples: list[InstanceSample]) -> dict[str, Tensor]:
        return self.match_losses(self.compute_queries(views), views, samples)

    @in_full_precision
    def match_losses(
        self, queries: Queries, views: Views, samples: list[InstanceSample]
    ) -> dict[str, Tensor]:
        cells, grid = queries.attention.shape[-2:], self.layout.grid
        pairs = [
            (queries[i], Targets.from_instances(sample.gt_instances, views.cameras[i], cells, grid))
            for i, sample in enumerate(samples)
        ]
        terms = [
            self._compute_sample_losses(*pair, match, sample)
            for pair, match, sample in zip(pairs, self.matcher(pairs), samples, strict=True)
        ]
        return {
            name: torch.stack([sample_terms[name] for sample_terms in terms]).mean()
            for name in terms[0]
        }

    def _compute_sample_losses(
        self,
        queries: Queries,
        targets: Targets,
        match: tuple[Tensor, Tensor],
        sample: InstanceSample,
    ) -> dict[str, Tensor]:
        query, target = (upload(indices, self.device) for indices in match)
        history = self.layout.history
        observed = queries.compute_observed_steps()
        if self.training and sample.random_value < self.teacher_forcing:
            exists = targets.exists[target, :history, None]
            true_steps = targets.centres[target, :history, :2].diff(dim=1)
            observed[query] = true_steps.where(exists[:, 1:] & exists[:, :-1], observed[query])
        features = self.trajectory_head.build_features(queries.states, observed)[query]
        steps = self.predict_steps(features, observed[query])
        future = targets.get_future_steps(target)
        shapes = self.shape_head(queries.states[-1])
        losses = self.criterion(
            queries, shapes, self.path_edits.apply_true_mode(steps, *future), targets, match
        )

        if self.extra_losses:
            losses = self.extra_losses(
                losses, queries, targets, (query, target), self.epoch, self.iteration
            )
        centre_errors = queries.centres[query, -1] - targets.centres[target, history - 1]
        step_weights = self.criterion.compute_step_weights(*future)
        losses |= self.path_edits.loss(
            features, steps, centre_errors[:, :2], *future, step_weights, self.epoch
        )
        if self.rescoring and self.training:
            self.rescoring.track(queries, query)
        return losses


def _build_optional(key: str, config: Any, **defaults: Any) -> Any:
    """Build the module that `model.<key>` specifies, or return None if it is disabled."""
    if not config:
        return None
    if not isinstance(config, dict) or "type" not in config:
        raise Occ4dError(
            f"model.{key} has no type. Set model.{key}.type, as lightrocc-release does."
        )
    return MODELS.build(config, default_args=defaults)


def _collect_attention(queries: Queries, views: Views, index: int, sample: InstanceSample) -> dict:
    """Return the instances' attention maps in the present frame, with its images and cameras."""
    cameras = views.cameras[index, -1]
    tensors = cameras.intrinsics.cpu(), cameras.present_from_camera.cpu(), cameras.valid.cpu()
    return dict(
        maps=_to_numpy(queries.attention[sample.pred_instances.ids.tolist()].float()),
        images=_to_numpy(views.images[index, -1]),
        cameras=Cameras(*tensors, cameras.image_size),
    )


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
