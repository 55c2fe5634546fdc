#!/usr/bin/env bash
# Train the weights that ship with gast-vp-tiny, on synthetic data alone: shipped_weights.sh [DIR]
set -euo pipefail
weights=$(realpath "$(dirname "$0")/..")/configs/gastvp/gast-vp-tiny.pth
mkdir -p "${1:-work_dirs/shipped}"
cd "${1:-work_dirs/shipped}"  # so that the checkpoint stores relative paths

occ4d synth world --seed 21 --traffic varied --train-scenes 64 --val-scenes 1 --parts occ3d
OMP_NUM_THREADS=1 occ4d train gast-vp-tiny --data-root world --work-dir run --cfg-options \
    train_cfg.max_iters=2000 train_cfg.val_interval=2000
# Without the run's state, which names this machine's directories.
python - "$weights" << 'END'
import sys, torch
saved = torch.load("run/iter_2000.pth")
meta = {key: saved["meta"][key] for key in ("occ4d", "cfg", "experiment_name", "dataset_meta")}
torch.save(dict(meta=meta, state_dict=saved["state_dict"]), sys.argv[1])
END
