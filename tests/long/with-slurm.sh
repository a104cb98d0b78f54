#!/usr/bin/env bash
# Runs a command beside a one-node Slurm cluster from Debian's packages. Needs root.
# The cluster has namespaces of its own: no other host reaches it, and it ends with the command.
set -euo pipefail

if [ $$ != 1 ]; then
    if ! hash slurmctld slurmd sbatch munged ip 2>/dev/null; then
        apt-get update
        DEBIAN_FRONTEND=noninteractive apt-get install --yes slurmctld slurmd slurm-client munge iproute2
    fi
    exec unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"
fi

ip link set lo up
ip address add 127.0.0.2/8 dev lo # without a second address, the resolver tells Slurm that there is no IPv4

home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
chmod 755 "$home"
mungekey --create --keyfile="$home/key"
munged --key-file="$home/key" --socket="$home/munge" --{pid,log,seed}-file="$home/munged" --force

export SLURM_CONF="$home/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthInfo=socket=$home/munge
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=$(nproc --all)
PartitionName=test Nodes=ALL Default=YES
CONF
slurmctld
slurmd
timeout 60 srun true

"$@"
