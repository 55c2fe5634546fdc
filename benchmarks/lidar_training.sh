#!/usr/bin/env bash
# Train GAST-VP on unlabelled LiDAR logs, and score it beside rigid-warp on other logs.
#   benchmarks/lidar_training.sh WORK_DIRECTORY TRAINING_LOGS TEST_LOGS...
# All logs must work with `occ4d import --rate 2`. A second call reuses what exists.
set -euo pipefail
work=$1

python -m occ4d import "$2" --out "$work/train" --split train --rate 2 --no-labels
checkpoint=$work/run/iter_600.pth
[ -f "$checkpoint" ] || python -m occ4d train gast-vp-short --data-root "$work/train" \
    --work-dir "$work/run" --cfg-options test_cfg=None test_dataloader=None test_evaluator=None
for logs in "${@:3}"; do
    root=$work/$(basename "$logs")
    python -m occ4d import "$logs" --out "$root" --rate 2 --no-labels
    python -m occ4d test rigid-warp --data-root "$root" --work-dir "$work" --out "$root-warp.json"
    python -m occ4d test gast-vp-short "$checkpoint" --data-root "$root" --work-dir "$work" \
        --out "$root-vp.json"
done
