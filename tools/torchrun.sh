#!/usr/bin/env bash
# torchrun.sh PROCESSES SCRIPT [its arguments]: what the dist_*.sh scripts share.
tools=$(dirname "$0")
PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}" exec python -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$1" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$tools/$2" "${@:3}" --launcher pytorch
