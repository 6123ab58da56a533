"""The ordinary suite runs a sample of the faults. `make chaos` runs them all."""

import os
import random

IS_FULL_RUN = bool(os.environ.get("HANDRAIL_CHAOS"))
SEED = int(os.environ.get("HANDRAIL_CHAOS_SEED", "1"))


def select_size(short, whole):
    return whole if IS_FULL_RUN else short


def create_rng(*purpose):
    return random.Random(repr((SEED, *purpose)))
