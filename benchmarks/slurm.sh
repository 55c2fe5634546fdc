#!/usr/bin/env bash
# Both Slurm scripts on two CPU tasks of a throw-away one-node cluster: slurm.sh
# Run it as root in the active environment, with Debian's slurmctld, slurmd, slurm-client and munge,
# and iproute2. The cluster lives in a network namespace that has only loopback.
set -euo pipefail
[[ ${1:-} == inside ]] || exec unshare --net bash "$0" inside
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo offers no IPv4 while 127.0.0.1 is all there is
tools=$(realpath "$(dirname "$0")/../tools")
cd "$(mktemp -d)"
trap 'kill $(jobs -p); wait; rm -r "$PWD"' EXIT

export SLURM_CONF=$PWD/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=occ4d
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD
SlurmdSpoolDir=$PWD
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=cpu Nodes=ALL
END
mungekey --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$PWD/munge.socket" \
    --pid-file munged.pid --seed-file munged.seed 2> munged.log &
sleep 1
slurmctld -D 2> slurmctld.log &
slurmd -D 2> slurmd.log &

python -m occ4d synth world --train-scenes 1 --val-scenes 1 --frames 12 --parts occ3d
export GPUS=2 GPUS_PER_NODE=0 CPUS_PER_TASK=1 SRUN_ARGS="--immediate=60 --time=10"
"$tools/slurm_train.sh" cpu train gast-tiny run --data-root world --cfg-options train_cfg.max_iters=4
"$tools/slurm_test.sh" cpu test gast-tiny run/iter_4.pth --data-root world --out result.json
grep --quiet '"windows": 3' result.json
echo "Trained on two tasks, and tested each of three windows once."
