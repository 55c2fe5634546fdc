"""Things that go wrong in a run, as hooks and transforms that a config can name."""

import os
import resource
import signal
import threading
from pathlib import Path

import torch
from mmengine.hooks import Hook

from occ4d.engine.launch import get_model
from occ4d.registry import HOOKS, TRANSFORMS


@HOOKS.register_module()
class Terminate(Hook):
    """Sends SIGTERM in an iteration, or in the validation after it."""

    def __init__(self, at, validating=False):
        self.at, self.validating = at, validating

    def before_train_iter(self, runner, **_):
        self.send(not self.validating and runner.iter + 1 == self.at)

    def before_val_iter(self, runner, **_):
        self.send(self.validating and runner.iter == self.at)

    def send(self, now):
        if now:
            os.kill(os.getpid(), signal.SIGTERM)


@HOOKS.register_module()
class FillDisk(Hook):
    def __init__(self, at):
        self.at = at

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.at:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))


@HOOKS.register_module()
class Poison(Hook):
    """In some iterations, the last rank's first layer of a kind gets NaN, forward or backward."""

    def __init__(self, at, layer="LayerNorm", backward=False):
        self.at, self.layer, self.backward = at, layer, backward

    def before_train(self, runner):
        def inject_non_finite(tensor):
            now = runner.iter + 1 in self.at and runner.rank == runner.world_size - 1
            return tensor * torch.nan if now and layer.training else tensor

        kind = getattr(torch.nn, self.layer)
        layer = next(m for m in get_model(runner).modules() if isinstance(m, kind) and m.training)
        if self.backward:
            layer.weight.register_hook(inject_non_finite)
        else:
            layer.register_forward_pre_hook(lambda _, inputs: inject_non_finite(inputs[0]))


@TRANSFORMS.register_module()
class NoteLoads:
    def __call__(self, record):
        with Path("loads.txt").open("a") as file:
            file.write(f"{record['token']}\n")
        return record


@TRANSFORMS.register_module()
class StartThreadInWorker:
    """While a worker unpickles it, receives SIGTERM and starts a thread, as some imports do."""

    def __reduce__(self):
        return type(self), (True,)

    def __init__(self, is_in_worker=False):
        if is_in_worker:
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Thread(target=threading.Event().wait, daemon=True).start()

    def __call__(self, record):
        return record


@TRANSFORMS.register_module()
class StoreLambda:
    def __init__(self):
        self.function = lambda record: record

    def __call__(self, record):
        return self.function(record)


@TRANSFORMS.register_module()
class RemoveObjects:
    """Empties the windows of the first rank."""

    def __call__(self, record):
        keep = slice(None) if int(os.environ.get("RANK", 0)) else slice(0)
        return record | dict(instances=record["instances"].select(keep))
