Collections:
  - Name: GAST
    Paper:
      Title: Geometry-Aware Spatio-Temporal Context Modeling for 4D Occupancy Forecasting
      URL: https://arxiv.org/abs/2608.15279
    README: projects/GAST/README.md

Models:
  - Name: gast_4xb2-30e_occ3d-nus
    Alias: gast
    In Collection: GAST
    Config: configs/gast/gast_4xb2-30e_occ3d-nus.py
  - Name: gast_pred-traj_4xb2-30e_occ3d-nus
    Alias: gast-predicted
    In Collection: GAST
    Config: configs/gast/gast_pred-traj_4xb2-30e_occ3d-nus.py
  - Name: gast_cmd-traj_4xb2-30e_occ3d-nus
    Alias: gast-command
    In Collection: GAST
    Config: configs/gast/gast_cmd-traj_4xb2-30e_occ3d-nus.py
  - Name: gast_row1_4xb2-30e_occ3d-nus
    Alias: gast-row1
    In Collection: GAST
    Config: configs/gast/gast_row1_4xb2-30e_occ3d-nus.py
  - Name: gast_row2_4xb2-30e_occ3d-nus
    Alias: gast-row2
    In Collection: GAST
    Config: configs/gast/gast_row2_4xb2-30e_occ3d-nus.py
  - Name: gast_row3_4xb2-30e_occ3d-nus
    Alias: gast-row3
    In Collection: GAST
    Config: configs/gast/gast_row3_4xb2-30e_occ3d-nus.py
  - Name: gast_row4_4xb2-30e_occ3d-nus
    Alias: gast-row4
    In Collection: GAST
    Config: configs/gast/gast_row4_4xb2-30e_occ3d-nus.py
  - Name: gast_row5_4xb2-30e_occ3d-nus
    Alias: gast-row5
    In Collection: GAST
    Config: configs/gast/gast_row5_4xb2-30e_occ3d-nus.py
  - Name: gast_row6_4xb2-30e_occ3d-nus
    Alias: gast-row6
    In Collection: GAST
    Config: configs/gast/gast_row6_4xb2-30e_occ3d-nus.py
  - Name: gast_scale-50_4xb2-30e_occ3d-nus
    Alias: gast-scale-50
    In Collection: GAST
    Config: configs/gast/gast_scale-50_4xb2-30e_occ3d-nus.py
  - Name: gast_scale-100_4xb2-30e_occ3d-nus
    Alias: gast-scale-100
    In Collection: GAST
    Config: configs/gast/gast_scale-100_4xb2-30e_occ3d-nus.py
  - Name: gast_scale-200_4xb2-30e_occ3d-nus
    Alias: gast-scale-200
    In Collection: GAST
    Config: configs/gast/gast_scale-200_4xb2-30e_occ3d-nus.py
  - Name: gast_no-recon_4xb2-30e_occ3d-nus
    Alias: gast-no-recon
    In Collection: GAST
    Config: configs/gast/gast_no-recon_4xb2-30e_occ3d-nus.py
  - Name: gast_3d-decoder_4xb2-30e_occ3d-nus
    Alias: gast-3d
    In Collection: GAST
    Config: configs/gast/gast_3d-decoder_4xb2-30e_occ3d-nus.py
  - Name: gast_nearest_4xb2-30e_occ3d-nus
    Alias: gast-nearest
    In Collection: GAST
    Config: configs/gast/gast_nearest_4xb2-30e_occ3d-nus.py
  - Name: gast_4xb2-30e_occ3d-nus-stc
    Alias: gast-stc
    In Collection: GAST
    Config: configs/gast/gast_4xb2-30e_occ3d-nus-stc.py
  - Name: gast_pred-traj_4xb2-30e_occ3d-nus-stc
    Alias: gast-stc-predicted
    In Collection: GAST
    Config: configs/gast/gast_pred-traj_4xb2-30e_occ3d-nus-stc.py
  - Name: gast_cmd-traj_4xb2-30e_occ3d-nus-stc
    Alias: gast-stc-command
    In Collection: GAST
    Config: configs/gast/gast_cmd-traj_4xb2-30e_occ3d-nus-stc.py
  - Name: gast_4xb2-30e_occ3d-nus-8s
    Alias: gast-8s
    In Collection: GAST
    Config: configs/gast/gast_4xb2-30e_occ3d-nus-8s.py
  - Name: gast_4xb2-30e_occ3d-nus-to-waymo-10hz
    Alias: gast-waymo-10hz
    In Collection: GAST
    Config: configs/gast/gast_4xb2-30e_occ3d-nus-to-waymo-10hz.py
  - Name: gast_4xb2-30e_occ3d-nus-to-waymo-2hz
    Alias: gast-waymo-2hz
    In Collection: GAST
    Config: configs/gast/gast_4xb2-30e_occ3d-nus-to-waymo-2hz.py
  - Name: gast_release_4xb1-30e_occ3d-nus
    Alias: gast-release
    In Collection: GAST
    Config: configs/gast/gast_release_4xb1-30e_occ3d-nus.py
  - Name: gast_release_cmd-traj_4xb1-30e_occ3d-nus
    Alias: gast-release-command
    In Collection: GAST
    Config: configs/gast/gast_release_cmd-traj_4xb1-30e_occ3d-nus.py
  - Name: gast-tiny_1xb1_occ3d-nus
    Alias: gast-tiny
    In Collection: GAST
    Config: configs/gast/gast-tiny_1xb1_occ3d-nus.py
  - Name: gast-tiny_row1_1xb1-short_occ3d-nus
    Alias: gast-tiny-row1
    In Collection: GAST
    Config: configs/gast/gast-tiny_row1_1xb1-short_occ3d-nus.py
  - Name: gast-tiny_row2_1xb1-short_occ3d-nus
    Alias: gast-tiny-row2
    In Collection: GAST
    Config: configs/gast/gast-tiny_row2_1xb1-short_occ3d-nus.py
  - Name: gast-tiny_row3_1xb1-short_occ3d-nus
    Alias: gast-tiny-row3
    In Collection: GAST
    Config: configs/gast/gast-tiny_row3_1xb1-short_occ3d-nus.py
  - Name: gast-tiny_row4_1xb1-short_occ3d-nus
    Alias: gast-tiny-row4
    In Collection: GAST
    Config: configs/gast/gast-tiny_row4_1xb1-short_occ3d-nus.py
  - Name: gast-tiny_row5_1xb1-short_occ3d-nus
    Alias: gast-tiny-row5
    In Collection: GAST
    Config: configs/gast/gast-tiny_row5_1xb1-short_occ3d-nus.py
  - Name: gast-tiny_row6_1xb1-short_occ3d-nus
    Alias: gast-tiny-row6
    In Collection: GAST
    Config: configs/gast/gast-tiny_row6_1xb1-short_occ3d-nus.py
  - Name: gast-tiny_1xb1-short_demo
    Alias: gast-demo
    In Collection: GAST
    Config: configs/gast/gast-tiny_1xb1-short_demo.py
