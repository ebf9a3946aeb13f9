"""`nvidia-smi` for two GPUs. Files in the current folder give their MIG instances and memory."""

NVIDIA_SMI = """#!/bin/sh
if [ "$1" = -L ]; then
  echo "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-aa11)"
  echo "GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-bb22)"
  cat mig 2>/dev/null
elif [ "${1%%=*}" = --query-compute-apps ]; then
  sed -n 's/, [0-9]\\{4,\\}$/, 4242/p' memory 2>/dev/null
else
  cat memory 2>/dev/null || printf 'GPU-aa11, 1\\nGPU-bb22, 1\\n'
  [ -f next-memory ] && mv next-memory memory
fi
exit 0
"""
