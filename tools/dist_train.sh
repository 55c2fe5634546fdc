#!/usr/bin/env bash
# dist_train.sh CONFIG GPUS [arguments of train.py]
exec bash "$(dirname "$0")/torchrun.sh" "${2:?usage: $0 CONFIG GPUS}" train.py "$1" "${@:3}"
