#!/usr/bin/env bash
# dist_ablate.sh GPUS CONFIG... [arguments of ablate.py]
exec bash "$(dirname "$0")/torchrun.sh" "${1:?usage: $0 GPUS CONFIG...}" ablate.py "${@:2}"
