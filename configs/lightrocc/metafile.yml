Collections:
  - Name: LighTROcc
    Paper:
      Title: "LighTROcc: Lightweight 4D Occupancy Forecasting via Instance-Centric 3D Gaussians"
      URL: https://arxiv.org/abs/2610.09444
    README: projects/LighTROcc/README.md

Models:
  - Name: lightrocc_r18_8xb1-20e_nus-1600x896
    Alias: lightrocc
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_8xb1-20e_nus-704x256
    Alias: lightrocc-704
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_8xb1-20e_nus-704x256.py
  - Name: lightrocc_r18_release_8xb1-20e_nus-1600x896
    Alias: lightrocc-release
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_release_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_release_8xb1-20e_nus-704x256
    Alias: lightrocc-release-704
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_release_8xb1-20e_nus-704x256.py
  - Name: lightrocc_r18_lidar-labels_8xb1-20e_nus-1600x896
    Alias: lightrocc-lidar
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_lidar-labels_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_sparse-labels_8xb1-20e_nus-1600x896
    Alias: lightrocc-sparse
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_sparse-labels_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_inflated-labels_8xb1-20e_nus-1600x896
    Alias: lightrocc-inflated
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_inflated-labels_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_hard-argmax_8xb1-20e_nus-1600x896
    Alias: lightrocc-hard
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_hard-argmax_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_direct_8xb1-20e_nus-1600x896
    Alias: lightrocc-direct
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_direct_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_const-velocity_8xb1-20e_nus-1600x896
    Alias: lightrocc-const-velocity
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_const-velocity_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_q100_8xb1-20e_nus-1600x896
    Alias: lightrocc-q100
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_q100_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_q900_8xb1-20e_nus-1600x896
    Alias: lightrocc-q900
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_q900_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_analysis_8xb1-20e_nus-1600x896
    Alias: lightrocc-analysis
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_analysis_8xb1-20e_nus-1600x896.py
  - Name: lightrocc_r18_q900-analysis_8xb1-20e_nus-1600x896
    Alias: lightrocc-q900-analysis
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc_r18_q900-analysis_8xb1-20e_nus-1600x896.py
  - Name: lightrocc-tiny_1xb1_nus-480x96
    Alias: lightrocc-tiny
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc-tiny_1xb1_nus-480x96.py
  - Name: lightrocc-tiny_analysis_1xb1_nus-480x96
    Alias: lightrocc-tiny-analysis
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc-tiny_analysis_1xb1_nus-480x96.py
  - Name: lightrocc-tiny_soft-argmax_1xb1-short_nus-480x96
    Alias: lightrocc-tiny-soft
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc-tiny_soft-argmax_1xb1-short_nus-480x96.py
  - Name: lightrocc-tiny_hard-argmax_1xb1-short_nus-480x96
    Alias: lightrocc-tiny-hard
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc-tiny_hard-argmax_1xb1-short_nus-480x96.py
  - Name: lightrocc-tiny_direct_1xb1-short_nus-480x96
    Alias: lightrocc-tiny-direct
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc-tiny_direct_1xb1-short_nus-480x96.py
  - Name: lightrocc-tiny_1xb1-short_demo
    Alias: lightrocc-demo
    In Collection: LighTROcc
    Config: configs/lightrocc/lightrocc-tiny_1xb1-short_demo.py
