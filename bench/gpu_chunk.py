"""One warm chunk of a model's forecast, between the marks that a profiler can wait for.

ncu --profile-from-start off python bench/gpu_chunk.py higher-modes
"""

import sys

import torch
from gpu_rig import inspirals

from gwkernels import Forecaster
from gwkernels.engines.cuda.engine import CHUNKS_PER_ROUND

if __name__ == "__main__":
    forecaster = Forecaster.load(model := sys.argv[1], "cuda")
    rows = forecaster.engine.rows_per_call // CHUNKS_PER_ROUND * forecaster.config.channels // 2
    forecaster(strain := inspirals(model, rows))
    with torch.cuda.profiler.profile():
        forecaster(strain)
