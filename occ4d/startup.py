"""Importing large libraries quickly."""

import gc
from importlib import import_module
from types import ModuleType


def import_without_collection(name: str) -> ModuleType:
    """Import a module with the garbage collector paused.

    PyTorch and OpenMMLab create half a million long-lived objects, which the collector would
    traverse again and again.
    """
    was_enabled, was_frozen = gc.isenabled(), gc.get_freeze_count() > 0
    gc.disable()
    try:
        return import_module(name)
    finally:
        if not was_frozen:  # this pair moves them to the oldest generation, with no traversal
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
