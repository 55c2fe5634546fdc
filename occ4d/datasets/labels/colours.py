"""Colours for instances, and for classes that have none."""

import colorsys

GOLDEN_RATIO_STEP = (
    0.618034  # the hue step, as a fraction of the circle, which keeps nearby ids distinct
)
HUE_COUNT = 255  # so that a label fits a byte


def get_colour(identity: int) -> tuple[int, ...]:
    hue = identity % HUE_COUNT
    rgb = colorsys.hsv_to_rgb(hue * GOLDEN_RATIO_STEP % 1, 0.9, 0.95 - 0.2 * (hue % 2))
    return tuple(round(255 * value) for value in rgb)
