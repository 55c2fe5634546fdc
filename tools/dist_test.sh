#!/usr/bin/env bash
# dist_test.sh CONFIG CHECKPOINT GPUS [arguments of test.py]
exec bash "$(dirname "$0")/torchrun.sh" "${3:?usage: $0 CONFIG CHECKPOINT GPUS}" test.py "$1" "$2" "${@:4}"
