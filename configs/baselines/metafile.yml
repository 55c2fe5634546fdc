Collections:
  - Name: Baselines
    README: docs/reference/protocols.md

Models:
  - Name: copy-last_occ3d-nus
    Alias: copy-last
    In Collection: Baselines
    Config: configs/baselines/copy-last_occ3d-nus.py
  - Name: rigid-warp_occ3d-nus
    Alias: rigid-warp
    In Collection: Baselines
    Config: configs/baselines/rigid-warp_occ3d-nus.py
  - Name: tracked-warp_occ3d-nus
    Alias: tracked-warp
    In Collection: Baselines
    Config: configs/baselines/tracked-warp_occ3d-nus.py
  - Name: static-boxes_nus
    Alias: static-boxes
    In Collection: Baselines
    Config: configs/baselines/static-boxes_nus.py
  - Name: constant-velocity-boxes_nus
    Alias: constant-velocity-boxes
    In Collection: Baselines
    Config: configs/baselines/constant-velocity-boxes_nus.py
