#!/bin/sh
# Runs a command under mpiexec as four ranks on two "hosts": network namespaces that share nothing but a virtual cable.
# Both are private to this script. It needs unshare, nsenter and ip, but not root.
#
#     examples/two_hosts.sh meshplan run CONFIG.json --cluster 2x2xcpu --batch 8 --seq 32 --steps 3 --pp 2 --check
set -eu

if [ -n "${SECOND_HOST:-}" ]; then # mpiexec calls this script in place of ssh: -x HOST COMMAND
    host=$2
    shift 2
    [ "$host" = 10.0.0.1 ] && exec sh -c "$*"
    exec nsenter --target "$SECOND_HOST" --net --mount --wd="$PWD" sh -c "$*"
fi
[ -n "${FIRST_HOST:-}" ] || FIRST_HOST=1 exec unshare --map-root-user --net --mount sh "$0" "$@"

unshare --net --mount sleep 86400 >/dev/null 2>&1 &
export SECOND_HOST=$!
trap 'kill "$SECOND_HOST"' EXIT
until [ "$(cat "/proc/$SECOND_HOST/comm")" = sleep ]; do sleep 0.01; done

# Each host mounts a /sys of its own, where MPI looks for network devices.
ip link add cable type veth peer name cable netns "$SECOND_HOST"
plug='mount -t sysfs sysfs /sys && ip link set lo up && ip address add "$0/24" dev cable && ip link set cable up'
sh -c "$plug" 10.0.0.1
nsenter --target "$SECOND_HOST" --net --mount sh -c "$plug" 10.0.0.2
until ip link show cable | grep -q 'state UP' && nsenter --target "$SECOND_HOST" --net ip link show cable | grep -q 'state UP'
do sleep 0.05; done

# Or MPI would notice that both are one machine, and use shared memory between them.
export UCX_TLS=tcp,self UCX_NET_DEVICES=cable
mpiexec -launcher ssh -launcher-exec "$(realpath "$0")" -localhost 10.0.0.1 -hosts 10.0.0.1:2,10.0.0.2:2 -n 4 "$@"
