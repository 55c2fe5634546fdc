"""The base classes of all forecasters and of semantic occupancy forecasters."""

from abc import ABCMeta
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from mmengine.model import BaseModel
from torch import Tensor

from occ4d.errors import Occ4dError
from occ4d.models.cuda_graphs import replay_stage
from occ4d.models.execution import PRECISIONS, Tunable, choose_precision, compile_stage
from occ4d.models.frame_hashes import hash_frames
from occ4d.models.published_weights import PublishedWeights
from occ4d.ops.memo import clear_memos, list_modules, list_weights, memoise
from occ4d.structures import Forecast, Layout, Observation, OccupancySample
from occ4d.tasks import INSTANCES, OCCUPANCY, Task

Frames = tuple[slice, slice]  # an index into the B and H axes


class _AppliesExecution(ABCMeta):
    """A metaclass that applies `execution` after a subclass has built its submodules."""

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        model = super().__call__(*arguments, **options)
        model.set_execution(model.execution)
        return model


class Forecaster(BaseModel, metaclass=_AppliesExecution):
    """A model with a task layout and execution options.

    Args:
        layout: the fields of `Layout`, from the data set's config.
        execution: `tuned`, or `plain` for eager fp32 with stock operators.
        precision: the number format of tuned forecasts: `auto`, `fp32`, `bf16` or `fp16`.
        stream: cache each frame's features for the next window. Like the next three, it
            applies only to tuned execution.
        with_cp: recompute the residual blocks' activations in the backward pass, to save memory.
        compiled: run the dense stages through `torch.compile`.
        cuda_graphs: on a GPU, replay a repeated forecast's kernels as CUDA graphs.
        pose_noise: the standard deviation of the noise added to the poses when forecasting, in
            metres and degrees.
    """

    TASK: ClassVar[Task] = INSTANCES
    INPUT: ClassVar[str]  # the input type, as recorded in results
    PREPROCESSOR: ClassVar[str]
    TEST_SETTINGS: ClassVar[frozenset[str]] = frozenset({"pose_noise"})  # unused in training
    FREE_SETTINGS: ClassVar[frozenset[str]] = frozenset()  # may also differ from a checkpoint's
    RETIRED_SETTINGS: ClassVar[frozenset[str]] = (
        frozenset()
    )  # in old checkpoints; now without effect
    DATA_SETTINGS: ClassVar[tuple[str, ...]] = ("layout", "trajectory")  # may change in fine-tuning
    CLASS_WEIGHTS: ClassVar[tuple[str, ...]] = ()  # name prefixes of the per-class weights
    ANY_HORIZON: ClassVar[bool] = False  # whether it forecasts for arbitrary requested times
    awaits_checkpoint = False  # if True, pretrained weights are not downloaded
    trajectory = "predicted"  # the model receives no future ego pose
    stream_count = 1  # the number of interleaved frame sequences: one per data loader worker
    tuned_on_val = False  # whether a setting was fitted to the split that it is scored on

    def __init__(
        self,
        layout: Mapping[str, Any],
        execution: str = "tuned",
        precision: str = "auto",
        stream: bool = True,
        with_cp: bool = False,
        compiled: bool = False,
        cuda_graphs: bool = True,
        pose_noise: float = 0.0,
        data_preprocessor: dict | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(data_preprocessor or dict(type=self.PREPROCESSOR), init_cfg)
        self.layout = Layout.from_config(layout)
        self.layout.grid.check("model.layout.grid")
        self.requested_precision = precision
        self.pose_noise = self.data_preprocessor.pose_noise = pose_noise
        self.stream, self.with_cp, self.compiled = stream, with_cp, compiled
        self.cuda_graphs = cuda_graphs
        if precision not in ("auto", *PRECISIONS):
            raise Occ4dError(
                f"model.precision is {precision!r}. Use auto, {', '.join(PRECISIONS)}."
            )
        self.set_execution(execution)

    @classmethod
    def adapt_config(cls, config: Any, default: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        """Adapt the values in `config` that are specific to the default data set to a recording.

        Args:
            default, data: the `metainfo` of the task's default data set, and of the recording.
        """

    def load_published(self, weights: PublishedWeights) -> None:
        """Fill every parameter from the file that the method's authors published."""
        raise Occ4dError(
            f"occ4d converts no published file of {type(self).__name__}. Train it with "
            "`occ4d train`."
        )

    def prepare_untrained_benchmark(self) -> None:
        """Change settings so that random weights cause as much work as trained ones."""

    def init_weights(self) -> None:
        if not self.awaits_checkpoint:
            super().init_weights()

    def set_execution(self, execution: str) -> None:
        """Switch between `tuned` and `plain`."""
        if execution not in ("tuned", "plain"):
            raise Occ4dError(f"model.execution is {execution!r}. Use tuned or plain.")
        self.execution, self.tuned = execution, execution == "tuned"
        clear_memos(self)
        for module in self.modules():
            if isinstance(module, Tunable):
                module.tuned, module.with_cp = self.tuned, self.tuned and self.with_cp
            if isinstance(module, torch.nn.Conv2d):
                memory = torch.channels_last if self.tuned else torch.contiguous_format
                module.weight.data = module.weight.data.to(memory_format=memory)

    def train(self, mode: bool = True) -> "Forecaster":
        clear_memos(self)
        return super().train(mode)

    def run(self, stage: Any, *arguments: Any) -> Any:
        """Call `stage`, a method with fixed shapes, compiling it if `compiled` is set."""
        if torch.compiler.is_compiling():
            return stage(*arguments)
        function = compile_stage(stage.__func__) if self.tuned and self.compiled else stage.__func__
        return self.replay(function, *arguments)

    def replay(self, function: Callable, *arguments: Any) -> Any:
        """Call `function(self, *arguments)`, as a CUDA graph if it is part of a GPU's forecast."""
        is_forecasting = not (
            self.training or torch.is_grad_enabled() or torch.compiler.is_compiling()
        )
        if not (is_forecasting and self.tuned and self.cuda_graphs and self.device.type == "cuda"):
            return function(self, *arguments)
        with torch.cuda.device(self.device):
            return replay_stage(self, function, arguments)

    def encode_history(
        self, encode: Callable[[Frames], Tensor], content: Sequence[Tensor]
    ) -> Tensor:
        """Return the (B, H, ...) features of all frames, reusing those cached from recent windows.

        Args:
            encode: maps an index into the B and H axes to the features of those frames.
            content: the (B, H, ...) tensors that determine a frame's features. Empty if the
                features also depend on other frames, which disables the cache.
        """
        # A GPU encodes frames again sooner than it returns them for hashing.
        is_on_host = content and content[0].is_cpu
        if self.training or not (is_on_host and self.tuned and self.stream):
            return encode((slice(None), slice(None)))
        keys, weights = hash_frames(content), list_weights(list_modules(self))
        cache: dict[Hashable, Tensor] = memoise(self, ("frames", self.precision), dict, weights)
        features = []
        for sample, window in enumerate(keys):
            # A GPU is only saturated by a full window. A CPU encodes one frame at a time, so that
            # the result is bitwise independent of the window at which a stream starts.
            if self.device.type != "cpu" and cache.keys().isdisjoint(window):
                window_features = encode((slice(sample, sample + 1), slice(None)))
                cache.update(zip(window, window_features.split(1, dim=1), strict=True))
            for time, key in enumerate(window):
                frame = slice(sample, sample + 1), slice(time, time + 1)
                cache[key] = cache.pop(key) if key in cache else encode(frame)
                features.append(cache[key])
        for key in list(cache)[: -self.stream_count * len(keys) * self.layout.history]:
            del cache[key]
        return torch.cat(features, dim=1)[0].unflatten(0, (len(keys), -1))

    @property
    def device(self) -> torch.device:
        return torch.device(self.data_preprocessor.device)

    @property
    def has_weights(self) -> bool:
        return next(self.parameters(), None) is not None

    @property
    def precision(self) -> str:
        """The number format in which forecasts run."""
        return choose_precision(self.requested_precision, self.device) if self.tuned else "fp32"

    def autocast(self) -> torch.autocast:
        """Return the autocast context in which forecasts run."""
        if self.precision == "fp32":
            return self.disable_autocast()
        return torch.autocast(self.device.type, PRECISIONS[self.precision])

    def disable_autocast(self) -> torch.autocast:
        """Return a context that disables autocast, for geometry and losses."""
        return torch.autocast(self.device.type, enabled=False)


class OccupancyForecaster(Forecaster):
    """Forecasts occupancy from past occupancy and poses. Subclasses define `forecast` and `loss`.

    Args:
        trajectory: `true` passes the model the future ego poses, `command` only each future
            frame's driving command, and `predicted` neither.
        reconstruct: also return the model's reconstruction of the history, if it makes one.
        probabilities: also return each voxel's probability of being occupied, if it has one.
    """

    TASK = OCCUPANCY
    INPUT, PREPROCESSOR = "occupancy", "OccupancyPreprocessor"
    TEST_SETTINGS = Forecaster.TEST_SETTINGS | {"probabilities"}
    KEEPS_UNKNOWN: ClassVar[bool] = False  # if False, unknown input voxels arrive as free
    IGNORES_PATH: ClassVar[bool] = False  # whether future poses only choose the output's frames
    FOLLOWS_PATH: ClassVar[bool] = True  # if False, the grids always lie along its own path
    predicts_path = True  # whether it can forecast without future poses

    def __init__(
        self,
        trajectory: str | bool = "true",
        reconstruct: bool = False,
        probabilities: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.trajectory = str(trajectory).lower()  # --cfg-options reads `true` as a boolean
        self.reconstruct, self.probabilities = reconstruct, probabilities
        if self.trajectory not in ("true", "predicted", "command"):
            raise Occ4dError(f"model.trajectory is {trajectory!r}. Use true, predicted or command.")

    def forward(
        self,
        inputs: dict[str, Tensor],
        data_samples: list[OccupancySample] | None = None,
        mode: str = "tensor",
    ) -> Any:
        """Return losses (`loss`), the samples with predictions (`predict`) or a `Forecast`."""
        observation = self.build_observation(self.graph_inputs(inputs))
        samples = data_samples or [OccupancySample() for _ in observation.occupancy]
        if mode == "loss":
            return self.loss(observation, [sample.apply_masks() for sample in samples])
        with torch.no_grad(), self.autocast():
            forecast = self.forecast(observation)
        if mode == "tensor":
            return forecast
        for index, sample in enumerate(samples):
            sample.set_data(forecast[index].to_sample_fields())
        return samples

    def forecast(self, observation: Observation) -> Forecast:
        raise NotImplementedError

    def build_observation(self, inputs: Mapping[str, Tensor]) -> Observation:
        occupancy = inputs["occupancy"]
        if not self.KEEPS_UNKNOWN:
            occupancy = occupancy.clamp(max=self.layout.free)
        return Observation(**{**inputs, "occupancy": occupancy})

    def encode_past(self, occupancy: Tensor) -> Tensor:
        """Return `encode` of (B, H, X, Y, Z) labels, streamed if the encoder allows it."""
        content = [occupancy] if getattr(self.encoder, "frame_by_frame", False) else []
        return self.encode_history(lambda frames: self.encode(occupancy[frames]), content)

    def map_frames(self, stage: Callable[[Tensor], tuple], latents: Tensor) -> list[Tensor]:
        """Apply a stage that processes each frame independently to (B, T, ...) latents.

        A tuned CPU model processes one frame at a time, to stay in cache; a GPU all frames at once.
        """
        groups = latents.split(1, dim=1) if self.tuned and latents.is_cpu else [latents]
        return [torch.cat(parts, dim=1) for parts in zip(*map(stage, groups), strict=True)]

    def graph_inputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the preprocessor's outputs that this model is allowed to receive."""
        names = self.get_input_names()
        return {name: tensor for name, tensor in inputs.items() if name in names}

    def get_input_names(self) -> set[str]:
        """Return the fields of `Observation` that this model reads."""
        is_read = dict(
            present_from_future=self.trajectory == "true",
            commands=self.trajectory == "command",
            times=self.ANY_HORIZON,
        )
        return {"occupancy", "present_from_past", *filter(is_read.get, is_read)}

    def graph(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the forecast as named tensors, for export."""
        forecast = self.forecast(self.build_observation(inputs))
        outputs = dict(
            labels=forecast.future,
            probabilities=forecast.probabilities,
            predicted_poses=forecast.present_from_future,
            paths=forecast.paths,
            path_probabilities=forecast.path_probabilities,
        )
        return {name: tensor for name, tensor in outputs.items() if tensor is not None}

    def graph_voxels(self, outputs: Mapping[str, Tensor]) -> Tensor:
        return outputs["labels"]

    def forecast_paths(self, observation: Observation, paths: Tensor) -> Iterator[Forecast]:
        """Forecast a window along each of (K, F, 4, 4) paths. `stream` encodes its past once."""
        return (
            self.forecast(replace(observation, present_from_future=path[None])) for path in paths
        )

    def loss(self, observation: Observation, samples: list[OccupancySample]) -> dict[str, Tensor]:
        raise NotImplementedError
