#!/usr/bin/env bash
# srun.sh PARTITION JOB_NAME SCRIPT [its arguments]: what the slurm_*.sh scripts share.
# GPUS counts the tasks. With GPUS_PER_NODE=0 they ask for no GPU, and Slurm places them.
tools=$(dirname "$0")
per_node=${GPUS_PER_NODE:-8}
gpus=(--gres="gpu:$per_node" --ntasks-per-node="$per_node")
[[ $per_node != 0 ]] || gpus=()
# SRUN_ARGS is a list of words, so it stays unquoted.
PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}" exec srun --partition="$1" --job-name="$2" \
    "${gpus[@]}" --ntasks="${GPUS:-8}" --cpus-per-task="${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 \
    $SRUN_ARGS python -u "$tools/$3" "${@:4}" --launcher slurm
