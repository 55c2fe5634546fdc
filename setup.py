"""One wheel holds the core, every project's package and the configs."""

from pathlib import Path

from setuptools import find_packages, setup

projects = {path.name: path.as_posix() for path in Path("projects").glob("*/occ4d_*")}
config_directories = {path.parent.parts for path in Path("configs").rglob("*.py")}
configs = [".".join(("occ4d", *parts)) for parts in config_directories]

setup(
    packages=[*find_packages(include=["occ4d*"]), *projects, *configs],
    package_dir={"occ4d": "occ4d", "occ4d.configs": "configs", **projects},
    package_data={
        "": ["metafile.yml", "*.pth"],
        "occ4d.reporting.leaderboard": ["published.yml", "assets/*"],
    },
)
