#!/usr/bin/env bash
# slurm_test.sh PARTITION JOB_NAME CONFIG CHECKPOINT [arguments of test.py]
: "${4:?usage: $0 PARTITION JOB_NAME CONFIG CHECKPOINT}"
exec bash "$(dirname "$0")/srun.sh" "$1" "$2" test.py "${@:3}"
