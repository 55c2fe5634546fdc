# The history is what STCOcc predicts from cameras. The targets stay the true labels.
# The published predictions cover only val, so training uses the true history, as in I²-World.
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
val_dataloader = dict(dataset=dict(history_root="stc-results"))
test_dataloader = val_dataloader
