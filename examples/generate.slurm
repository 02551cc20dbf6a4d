#!/bin/bash
# The 2025 paper's three datasets, split over an array. Submit it again to resume.
#
#     sbatch examples/generate.slurm /path/to/NRHybSur3dq8.h5
#SBATCH --job-name=gwkernels-generate
#SBATCH --array=0-15
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00
set -eu

for split in train validation test; do
    gwkernels generate "data/$split" --sampling "2025-$split" \
        --source nrhybsur3dq8 --surrogate-file "$1"
done
