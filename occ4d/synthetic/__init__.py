"""The demo world: a seeded procedural town, written in the real data sets' layouts."""

from occ4d.synthetic.generator import generate_scene
from occ4d.synthetic.world import write_world

__all__ = ["generate_scene", "write_world"]
