#!/usr/bin/env bash
# scripts/test-cluster.sh [PYTEST ARGUMENTS...]
# Runs tests/cluster/ with a real kubelet and a real Slurm, on the fake driver. It needs root.
# They run in namespaces that have no route out, and that end with the tests.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ $$ != 1 ]; then
  scripts/apt-install.sh busybox-static containerd containernetworking-plugins crun iproute2 \
    munge openssl slurm-client slurmctld slurmd
  scripts/conda-install.sh "$PWD/build/tools/cluster" \
    kubernetes-{server,node,client}=1.34 kubernetes-helm=4 etcd
  exec unshare --net --mount --pid --uts --ipc --fork --mount-proc --kill-child \
    scripts/test-cluster.sh "$@"
fi

hostname node1
ip link set lo up
ip address add 192.0.2.1/32 dev lo
for folder in /run /var/lib /var/log /dev/shm; do mount -t tmpfs -o mode=755 tmpfs $folder; done
chmod 1777 /dev/shm
echo "127.0.0.1 localhost node1" >/run/hosts
mount --bind /run/hosts /etc/hosts
mount --make-rshared /

# A kubelet would change the kernel's settings, and move processes between cgroups.
for folder in /proc/sys/{vm,kernel}; do mount --bind -o ro "$folder" "$folder"; done
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  copy=$(mktemp -p /run)
  echo "${setting#*=}" >"$copy"
  mount --bind "$copy" "/proc/sys/${setting%=*}"
done
mount -t cgroup2 -o ro none /sys/fs/cgroup

# The shell stays as process 1, to reap orphans.
settings=()
for name in "${!SLUICE_TEST_@}"; do settings+=("$name=${!name}"); done
env -i PATH="$PWD/build/tools/cluster/bin:/usr/sbin:/usr/bin" HOME=/run SLUICE_TEST_ISOLATED=1 \
  "${settings[@]}" .venv/bin/python -m pytest "$@" tests/cluster
exit
