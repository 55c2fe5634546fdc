Collections:
  - Name: GAST-VP
    README: projects/GASTVP/README.md

Models:
  - Name: gast-vp_4xb2-30e_occ3d-nus
    Alias: gast-vp
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp_4xb2-30e_occ3d-nus.py
  - Name: gast-vp-tiny_1xb1_occ3d-nus
    Alias: gast-vp-tiny
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-tiny_1xb1_occ3d-nus.py
    Weights: configs/gastvp/gast-vp-tiny.pth
  - Name: gast-vp-tiny_1xb1-short_occ3d-nus
    Alias: gast-vp-short
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-tiny_1xb1-short_occ3d-nus.py
  - Name: gast-vp-tiny_no-motion_1xb1-short_occ3d-nus
    Alias: gast-vp-no-motion
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-tiny_no-motion_1xb1-short_occ3d-nus.py
  - Name: gast-vp-tiny_no-completion_1xb1-short_occ3d-nus
    Alias: gast-vp-no-completion
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-tiny_no-completion_1xb1-short_occ3d-nus.py
  - Name: gast-vp-tiny_context_1xb1-short_occ3d-nus
    Alias: gast-vp-context
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-tiny_context_1xb1-short_occ3d-nus.py
  - Name: gast-vp-tiny_one-frame_1xb1-short_occ3d-nus
    Alias: gast-vp-one-frame
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-tiny_one-frame_1xb1-short_occ3d-nus.py
  - Name: gast-vp-tiny_no-augment_1xb1-short_occ3d-nus
    Alias: gast-vp-no-augment
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-tiny_no-augment_1xb1-short_occ3d-nus.py
  - Name: gast-vp-traffic_1xb4_replay
    Alias: gast-vp-traffic
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-traffic_1xb4_replay.py
  - Name: gast-vp-traffic_map_1xb4_replay
    Alias: gast-vp-traffic-map
    In Collection: GAST-VP
    Config: configs/gastvp/gast-vp-traffic_map_1xb4_replay.py
