# Ablation row 5: no temporal dynamics extraction (TDE).
_base_ = ["./gast_4xb2-30e_occ3d-nus.py"]
model = dict(temporal_context=None)
