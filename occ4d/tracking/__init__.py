"""Objects in semantic grids: detection, tracking and rigid motion, with nothing learnt.

Positions are (x, y) in voxels, and a voxel's centre is at its index. `Tracker` is tensor code with
no data-dependent loop, so that it runs on any device and exports to ONNX. `PaddedTracker` runs the
same steps as Triton kernels.
"""
