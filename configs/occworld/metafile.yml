Collections:
  - Name: OccWorld
    README: projects/OccWorld/README.md

Models:
  - Name: occworld_8xb1-30e_occ3d-nus
    Alias: occworld
    In Collection: OccWorld
    Config: configs/occworld/occworld_8xb1-30e_occ3d-nus.py
  - Name: occworld_vae_8xb1-30e_occ3d-nus
    Alias: occworld-vae
    In Collection: OccWorld
    Config: configs/occworld/occworld_vae_8xb1-30e_occ3d-nus.py
  - Name: occworld-tiny_1xb1_occ3d-nus
    Alias: occworld-tiny
    In Collection: OccWorld
    Config: configs/occworld/occworld-tiny_1xb1_occ3d-nus.py
  - Name: occworld-tiny_vae_1xb1_occ3d-nus
    Alias: occworld-tiny-vae
    In Collection: OccWorld
    Config: configs/occworld/occworld-tiny_vae_1xb1_occ3d-nus.py
