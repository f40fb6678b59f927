#!/usr/bin/env bash
# A real SLURM and a real Ray, in a network namespace with nothing but loopback. Needs root, and Debian's
# slurmctld, slurmd, slurm-client, munge and iproute2.
set -euo pipefail
cd "$(dirname "$0")/../.."
exec unshare --net bash -ec '
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo  # Without a second address, getaddrinfo finds no IPv4.
    CLUSTERS=1 exec .venv/bin/pytest tests/clusters "$@"
' -- "$@"
