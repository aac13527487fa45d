"""A regression case. It counts in the sign-off, and is replayed on the device."""

import numpy as np


def test_quiet_room(export):
    hiss = np.random.default_rng(0).normal(0, 1e-3, 16_000)
    export.compare([hiss]).assert_parity()
