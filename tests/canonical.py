"""The shapes that tests share. Every other shape compiles programs of its own."""

import reference

# The default method selects from this sample directly.
SHORT_SAMPLE = reference.draw_normal(1000, 3)
# The default method first halves these to a pool, in one program for each dimension.
LONG_SAMPLE = reference.draw_normal(10_000, 3)
LONG_SAMPLE_2D = reference.draw_normal(10_000, 2)
LONG_SAMPLE_4D = reference.draw_normal(10_000, 4)
SIZE = 40
# The shapes of the manual's examples.
MANUAL_SAMPLE = reference.draw_normal(5000, 2)
MANUAL_SIZE = 50
# Debiasing fits on a subset of a sample this long, and refits on the whole.
DEBIASED_DRAW_COUNT = 38_000
