"""The time grid and the physical domain of the models.

Times are in units of the total mass M, with t = 0 at the peak of the norm of all modes.
"""

import numpy as np

STEP = 2.0
INPUT_SAMPLES = 2450
FORECAST_SAMPLES = 115
TOTAL_SAMPLES = INPUT_SAMPLES + FORECAST_SAMPLES

FORECAST_START = -100.0
INPUT_END = FORECAST_START - STEP
INPUT_START = FORECAST_START - STEP * INPUT_SAMPLES

TIMES = INPUT_START + STEP * np.arange(TOTAL_SAMPLES)
TIMES.flags.writeable = False
INPUT_TIMES = TIMES[:INPUT_SAMPLES]
FORECAST_TIMES = TIMES[INPUT_SAMPLES:]

MAX_MASS_RATIO = 8.0
MAX_SPIN = 0.8
