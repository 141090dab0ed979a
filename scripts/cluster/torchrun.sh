#!/usr/bin/env bash
# Run this on every node. It suits Lightning with NanGuard() and loops with protect(); for an unedited
# Accelerate script, put `-m accelerate_nanguard` before the script's name.
#   NODES=4 NODE_RANK=0 MAIN_HOST=node0 scripts/cluster/torchrun.sh train.py --its-flags
# Under Lightning, the Trainer's num_nodes and devices must be NODES and PER_NODE.
set -euo pipefail
exec torchrun \
    --nnodes "${NODES:?the number of nodes}" \
    --node-rank "${NODE_RANK:?the number of this node, from 0}" \
    --nproc-per-node "${PER_NODE:-gpu}" \
    --master-addr "${MAIN_HOST:?the address of node 0}" \
    --master-port "${MAIN_PORT:-29500}" \
    "$@"
