# The page's glossary. docs/reference/protocols.md has the full definitions.
Scores:
  IoU: Intersection over union of the forecast's occupied voxels and the labels', in percent.
  mIoU: The mean of the classes' IoU.
  RayIoU: mIoU of simulated LiDAR rays, whose class and depth must both be correct.
  AP: Average precision of instance masks, averaged over mask IoU above 0.1, 0.2 and 0.3.
  AP_ctr: Average precision in the present frame, where a hit is a true centre within 1 m.
  Recall_loc: The fraction of present objects that have a prediction within 1 m.
  TSC: Temporal shape consistency, the IoU of an instance's aligned shapes in consecutive frames.
  VPQ: Video panoptic quality, which scores masks and their identity over time.
  avg: The summary over the horizons, such as 1s, 2s and 3s after the present.
  cur: The present frame.
  fut: The future frames.
  weighted: The mean of the IoU pooled up to each horizon, which favours the early frames.
  ms: The latency of one forecast, in milliseconds.
Protocols:
  strict: Every window of 4 past and 6 future frames. A class that the labels lack is left out.
  gast: As strict, but a horizon pools two frames, avg pools all six, and an absent class counts as 0.
  occworld: Windows of 5 + 6 frames, without a scene's last two. An absent class counts as 100.
  i2world: Every window of 5 + 6 frames. A class whose IoU is 0 is left out.
  geniedrive: As i2world, with windows of 4 + 6 frames.
  dome: Only the first window of each scene. An absent class counts as 100.
  i2world-padded: As i2world, with one window for each frame, repeating a scene's edges.
  strict-8s: As strict, with 16 future frames.
  dome-8s: As dome, with 16 future frames.
  lightrocc: Movable instances in the present and future frames. IoU is averaged over windows.
  cam4docc: Movable instances. Voxel counts are summed over windows before they are divided.
Inputs:
  occupancy input: The method receives the true semantic grids of the past.
  occupancy-and-map input: It receives past grids and a raster map of the roads.
  camera-occupancy input: It receives past grids that another model predicted from cameras.
  cameras input: It receives camera images.
  true-boxes input: It receives the true boxes of the past.
  true trajectory: It receives the ego vehicle's true future poses.
  command trajectory: It receives driving commands, which are derived from the true future poses.
  predicted trajectory: It receives nothing about the future.
  unknown trajectory: The source does not specify what it receives about the future.
Rows:
  window: Consecutive past and future frames of a scene, which are one sample.
  quoted: Copied from its source, and not measured with occ4d.
  tuned on val: A setting was fitted to the split that is scored, which can raise the score.
  unranked: Its protocol, input or windows are unknown or unconfirmed.
  alone: No other ranked row has the same data, protocol, input and trajectory.
