#!/bin/sh
# Runs a command with no network but a loopback of its own, and ends every process that it leaves.
# Ray probes an outside address and reports usage, so nothing in this repository starts it any other way.
set -eu
PATH="$PATH:/usr/sbin:/sbin"
export RAY_USAGE_STATS_ENABLED=0
# A token for this run alone, so that Ray neither reads nor writes one in the home folder.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
unset RAY_ADDRESS http_proxy https_proxy HTTP_PROXY HTTPS_PROXY all_proxy ALL_PROXY grpc_proxy
[ "$(id -u)" = 0 ] || as_root=--map-root-user
# The inner shell stays as process 1, which reaps orphans.
exec unshare ${as_root:-} --net --mount --pid --fork --mount-proc --kill-child sh -ec '
    ip link set lo up
    RAY_TMPDIR=$(mktemp -d /tmp/ray-XXXX)
    trap "umount -l $RAY_TMPDIR; rmdir $RAY_TMPDIR" EXIT
    mount -t tmpfs tmpfs "$RAY_TMPDIR"
    export RAY_TMPDIR ENVHERD_ISOLATED=$(readlink /proc/self/ns/net)
    "$@"' isolate "$@"
