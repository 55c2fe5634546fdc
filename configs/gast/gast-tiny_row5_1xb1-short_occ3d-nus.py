# Ablation row 5: no temporal dynamics extraction (TDE).
_base_ = ["./gast-tiny_row6_1xb1-short_occ3d-nus.py"]
model = dict(temporal_context=None)
