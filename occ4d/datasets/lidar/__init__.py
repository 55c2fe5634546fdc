"""From raw LiDAR logs to semantic grids: docs/reference/lidar.md."""
