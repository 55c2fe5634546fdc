Import:
  - configs/baselines/metafile.yml
  - configs/gast/metafile.yml
  - configs/gastvp/metafile.yml
  - configs/lightrocc/metafile.yml
  - configs/occworld/metafile.yml
