# Scores as their sources print them, in percent, on the complete val split. occ4d measured none.
#
# A row takes its table's keys unless it overrides them. A list of scores follows `spans`, with ~ where
# the source gives none. `unconfirmed` keeps a row unranked, and gives the reason. `labels` is a result's
# record where occ4d builds the same labels, and otherwise a name, which no result can match.

- source: GAST (arXiv 2608.15279), main results
  dataset: occ3d-nuscenes
  input: occupancy
  trajectory: "true"
  hardware: RTX 3090
  spans: [1s, 2s, 3s, avg]
  rows:
    - method: GAST
      protocol: gast
      source: &timed GAST (arXiv 2608.15279), main results and efficiency table
      scores: {mIoU: [55.54, 46.33, 40.18, 47.40], IoU: [60.77, 55.97, 51.96, 56.24]}
      ms: 80.03
    - method: I²-World
      protocol: i2world
      source: *timed
      scores: {mIoU: [47.62, 38.58, 32.98, 39.73], IoU: [54.29, 49.43, 45.69, 49.80]}
      ms: 227.09
    - method: GenieDrive
      protocol: geniedrive
      source: Huster-YZY/GenieDrive, assets/table_occ.png
      scores: {mIoU: [50.47, 41.47, 35.83, 42.59], IoU: [56.87, 51.46, 47.08, 51.80]}
    - method: COME
      protocol: dome
      source: *timed
      scores: {mIoU: [42.75, 32.97, 26.98, 34.23], IoU: [50.57, 43.47, 38.36, 44.13]}
      ms: 4377.67
    - method: DOME
      protocol: dome
      source: *timed
      scores: {mIoU: [35.11, 25.89, 20.29, 27.10], IoU: [43.99, 35.36, 29.74, 36.36]}
      ms: 1899.15
    - method: UniScene
      protocol: unknown
      note: given 2 frames, boxes and a map
      scores: {mIoU: [35.37, 29.59, 25.08, 31.76], IoU: [38.34, 32.70, 29.09, 34.84]}

    - method: GAST
      protocol: gast
      trajectory: command
      scores: {mIoU: [38.60, 24.79, 18.54, 27.38], IoU: [44.69, 34.21, 28.85, 35.90]}
    - method: OccWorld
      protocol: occworld
      trajectory: predicted # ego steps and commands affect only its planning output, not its labels
      scores: {mIoU: [25.78, 15.14, 10.51, 17.14], IoU: [34.63, 25.07, 20.18, 26.63]}
    - method: Copy&Paste
      protocol: occworld
      trajectory: predicted
      source: synsin0/COME, assets/result.png, or Huster-YZY/GenieDrive, assets/table_occ.png
      note: &copies repeats the present frame
      scores: {mIoU: [14.91, 10.54, 8.52, 11.33], IoU: [24.47, 19.77, 17.31, 20.52]}
    - method: COME
      protocol: dome
      trajectory: unknown
      note: BEV-Planner predicts its trajectory, perhaps from commands
      scores: {mIoU: [30.57, 19.91, 13.38, 21.29], IoU: [36.96, 28.26, 21.86, 29.03]}
    - method: DFIT-OccWorld
      <<: &after-occworld
        protocol: occworld
        trajectory: unknown
        unconfirmed: &unconfirmed protocol unconfirmed
        note: predicts its trajectory, perhaps from commands
      scores: {mIoU: [31.68, 21.29, 15.18, 22.71], IoU: [40.28, 31.24, 25.29, 32.27]}
    - method: RenderWorld
      <<: *after-occworld
      scores: {mIoU: [28.69, 18.89, 14.83, 20.80], IoU: [37.74, 28.41, 24.08, 30.08]}
    - method: OccLLaMA
      <<: *after-occworld
      scores: {mIoU: [25.05, 19.49, 15.26, 19.93], IoU: [34.56, 28.53, 24.41, 29.17]}

    - method: OccWorld-D
      protocol: occworld
      input: cameras
      trajectory: predicted
      scores: {mIoU: [11.55, 8.10, 6.22, 8.62], IoU: [18.90, 16.26, 14.43, 16.53]}
    - method: DFIT-OccWorld
      <<: *after-occworld
      input: cameras
      scores: {mIoU: [13.38, 10.16, 7.96, 10.50], IoU: [19.18, 16.85, 15.02, 17.02]}
    - method: Occ-LLM
      <<: *after-occworld
      input: cameras
      scores: {mIoU: [11.28, 10.21, 9.13, 10.21], IoU: [27.11, 24.07, 20.19, 23.79]}

    - method: GAST-STC
      protocol: gast
      input: camera-occupancy
      unconfirmed: *unconfirmed
      scores: {mIoU: [22.90, 19.93, 17.17, 20.16], IoU: [31.62, 29.92, 28.00, 29.87]}
    - method: GAST-STC
      protocol: gast
      input: camera-occupancy
      trajectory: command
      unconfirmed: *unconfirmed
      scores: {mIoU: [19.32, 13.96, 10.62, 14.84], IoU: [27.97, 23.35, 20.22, 23.87]}
    - method: I²-World-STC
      protocol: i2world
      input: camera-occupancy
      scores: {mIoU: [21.67, 18.78, 16.47, 18.97], IoU: [30.55, 28.76, 26.99, 28.77]}
    - method: DOME-STC
      protocol: unknown
      input: camera-occupancy
      scores: {mIoU: [17.79, 14.23, 11.58, 14.53], IoU: [26.39, 23.20, 20.42, 23.33]}

- source: GAST (arXiv 2608.15279), ablation
  dataset: occ3d-nuscenes
  protocol: gast
  input: occupancy
  trajectory: "true"
  spans: [avg]
  rows: # row 6 is GAST itself
    - {method: GAST row 1 (baseline), scores: {mIoU: [18.31], IoU: [29.01]}}
    - {method: GAST row 2 (+ EGT), scores: {mIoU: [31.78], IoU: [41.65]}}
    - {method: GAST row 3 (+ IFM), scores: {mIoU: [32.55], IoU: [42.63]}}
    - {method: GAST row 4 (+ FR), scores: {mIoU: [40.47], IoU: [49.15]}}
    - {method: GAST row 5 (+ GSCA), scores: {mIoU: [46.08], IoU: [55.50]}}

- source: GAST (arXiv 2608.15279), 8-second forecasts
  dataset: occ3d-nuscenes
  protocol: dome-8s
  input: occupancy
  trajectory: "true"
  spans: [8s, avg]
  rows:
    - {method: GAST, unconfirmed: *unconfirmed, scores: {mIoU: [15.96, 24.12], IoU: [30.87, 39.06]}}
    - {method: COME, scores: {mIoU: [~, 19.07], IoU: [~, 29.96]}}
    - {method: DOME, scores: {mIoU: [~, 15.83], IoU: [~, 25.21]}}

- source: lzzzzzm/II-World, Occ3D-Waymo results
  dataset: occ3d-waymo
  protocol: i2world-padded
  input: occupancy
  trajectory: "true"
  spans: [avg]
  rows:
    - {method: I²-World, frame_period: 0.1, scores: {mIoU: [43.73], IoU: [60.97]}}
    - {method: I²-World, scores: {mIoU: [36.38], IoU: [52.36]}}
    - <<: &copy-paste {method: Copy&Paste, trajectory: predicted, note: *copies}
      frame_period: 0.1
      scores: {mIoU: [28.34], IoU: [40.09]}
    - <<: *copy-paste
      scores: {mIoU: [17.17], IoU: [28.13]}
    - <<: &zero-shot
        method: GAST
        source: GAST (arXiv 2608.15279), zero-shot results
        unconfirmed: *unconfirmed
        note: trained on nuScenes
      frame_period: 0.1
      scores: {mIoU: [57.47]}
    - <<: *zero-shot
      scores: {mIoU: [46.70]}

- <<: &meshes
    dataset: nuscenes
    protocol: lightrocc
    labels: labels with the LighTROcc paper's meshes
    input: cameras
    trajectory: predicted
  source: LighTROcc (arXiv 2610.09444v1), Tables 1, 2, 8 and 9
  hardware: RTX Pro 6000
  spans: [cur, fut, avg, 0.5s, 1s, 1.5s, 2s]
  rows:
    - method: LighTROcc
      source: LighTROcc (arXiv 2610.09444v1), Tables 1 to 3, 8 and 9
      tuned_on_val: true
      note: 1600×896; equals a public fork's run with rescoring
      scores:
        IoU: [19.76, 15.30, 16.19, 17.15, 15.76, 14.62, 13.67]
        AP: [42.62, 33.34, 35.20, 39.35, 35.15, 31.16, 27.70]
        AP_ctr: 27.31
        Recall_loc: 31.06
        TSC: 91.32
      ms: 78.12
    - method: OccProphet
      note: 800×448
      scores:
        IoU: [17.57, 14.23, 14.89, 16.21, 14.46, 13.47, 12.78]
        AP: [20.14, 7.25, 9.83, 10.67, 7.42, 5.95, 4.96]
        TSC: 36.38
      ms: 305.93
    - method: OCFNet
      note: 1600×896
      scores:
        IoU: [13.42, 11.80, 12.12, 13.02, 12.11, 11.39, 10.68]
        AP: [10.71, 8.02, 8.56, 9.39, 8.17, 7.49, 7.03]
        TSC: 51.04
      ms: 1902.26
    - method: EfficientOCF
      note: 1600×896
      scores:
        IoU: [8.67, 8.59, 8.61, 9.16, 8.77, 8.41, 8.02]
        AP: [14.25, 14.13, 14.15, 15.36, 14.62, 13.75, 12.78]
        TSC: 65.67
      ms: 294.24
    - method: LighTROcc, constant velocity
      source: LighTROcc (arXiv 2610.09444v1), Table 9
      tuned_on_val: true
      scores:
        IoU: [~, ~, ~, 16.30, 12.72, 12.25, 11.18]
        AP: [~, ~, ~, 35.13, 27.49, 23.66, 23.19]

- <<: *meshes
  source: LighTROcc (arXiv 2610.09444v1), Tables 1 and 2
  hardware: RTX Pro 6000
  spans: [cur, fut, avg]
  rows:
    - method: LighTROcc†
      tuned_on_val: true
      note: 704×256; equals a public fork's run with rescoring
      scores: {IoU: [18.46, 14.34, 15.16], AP: [40.03, 31.30, 33.05]}
      ms: 39.84
    - method: SparseOcc
      note: &static 704×256; repeats its present prediction
      scores: {IoU: [18.42, 13.67, 14.62], AP: [20.05, 13.36, 14.70]}
      ms: 70.53
    - method: GUIDE
      note: *static
      scores: {IoU: [15.21, 12.40, 12.96], AP: [34.73, 24.51, 26.55]}
      ms: 122.51

- <<: *meshes
  source: LighTROcc (arXiv 2610.09444v1), Table 3
  spans: [avg]
  rows:
    - method: LighTROcc, direct regression
      scores: {IoU: [11.13], AP: [26.10], AP_ctr: 17.23, Recall_loc: 21.14}
    - method: LighTROcc, hard argmax
      scores: {IoU: [11.20], AP: [28.50], AP_ctr: 25.43, Recall_loc: 29.84}

- <<: *meshes
  source: LighTROcc (arXiv 2610.09444v1), Table 4
  spans: [avg]
  rows:
    - {method: "LighTROcc, 100 queries", note: 12.95 FPS, scores: {IoU: [15.16], AP: [34.01]}}
    - {method: "LighTROcc, 900 queries", note: 11.42 FPS, scores: {IoU: [14.13], AP: [31.61]}}

- <<: *meshes
  source: hwanyo14/Autonomous_Driving_26, RESULTS_TABLES.md
  tuned_on_val: true
  note: no rescoring; epoch chosen on val
  spans: [cur, fut, avg]
  rows:
    - {method: "LighTROcc fork, P > 0.85", scores: {IoU: [18.54, 14.51, 15.32]}}
    - {method: "LighTROcc fork, P > 0.75", scores: {IoU: [18.11, 14.32, 15.08]}}
    - {method: "LighTROcc† fork, P > 0.85", scores: {IoU: [17.81, 13.77, 14.58]}}
    - {method: "LighTROcc† fork, P > 0.75", scores: {IoU: [17.43, 13.66, 14.41]}}

# The paper specifies neither which objects count nor whether the boxes that it ignores are rotated.
- <<: *meshes
  source: LighTROcc (arXiv 2610.09444v1), Table 7
  labels: the LighTROcc paper's sparse labels (bbox-aware)
  spans: [cur, fut, avg]
  rows:
    - {method: LighTROcc, scores: {IoU: [11.42, 8.59, 9.16], AP: [17.56, 13.02, 13.93]}}
    - {method: SparseOcc, scores: {IoU: [11.91, 8.06, 8.83], AP: [9.48, 8.14, 8.41]}}
    - {method: OccProphet, scores: {IoU: [10.50, 8.09, 8.57], AP: [11.00, 8.13, 8.70]}}
    - {method: GUIDE, scores: {IoU: [6.48, 5.68, 5.84], AP: [10.71, 9.77, 9.96]}}
    - {method: OCFNet, scores: {IoU: [11.23, 3.84, 5.32], AP: [8.70, 2.80, 3.98]}}
    - {method: EfficientOCF, scores: {IoU: [1.52, 1.43, 1.45], AP: [11.56, 10.94, 11.06]}}

- <<: &cam4docc
    source: JLChen-C/OccProphet, project page
    dataset: nuscenes
    protocol: cam4docc
    input: cameras
    trajectory: predicted
    spans: [cur, fut, weighted]
  labels:
    source: inflated
    filter: cam4docc
    classes: [bicycle, bus, car, construction_vehicle, motorcycle, trailer, truck, other_vehicle,
              pedestrian, other_pedestrian]
  rows:
    - {method: OccProphet, scores: {IoU: [34.36, 26.94, 29.15]}}
    - {method: OCFNet, scores: {IoU: [31.30, 26.82, 27.98]}}
    - {method: PowerBEV-3D, scores: {IoU: [23.08, 21.25, 21.86]}}
    - {method: OpenOccupancy-C, note: *copies, scores: {IoU: [12.17, 11.45, 11.74]}}

- <<: *cam4docc
  labels: Cam4DOcc's fine-grained labels
  rows:
    - method: OccProphet
      unconfirmed: its code adds pedestrians to these labels
      scores: {IoU: [15.38, 10.69, 11.98]}
    - {method: OCFNet, scores: {IoU: [11.45, 9.68, 10.10]}}
    - {method: OpenOccupancy-C, note: *copies, scores: {IoU: [10.82, 8.02, 8.53]}}
    - {method: PowerBEV-3D, scores: {IoU: [5.91, 5.25, 5.49]}}
