"""Converting an image with an alpha channel or a transparent colour to RGB."""

import numpy as np
from PIL import Image

_BACKGROUND_LEVELS = np.array([0, 255, 128, 64, 192])
_CONTRAST_SCALE = 16  # Grey levels over which the cost of resembling the background falls by a factor of e.


def flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite `image` onto the grey level that contrasts most with its visible pixels.

    An alpha channel that is constant, or that holds a spectral band, is discarded instead.
    """
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = rgba.getchannel("A")
    rgb = rgba.convert("RGB")
    alpha_counts = np.array(alpha.histogram())
    if np.count_nonzero(alpha_counts) == 1:
        return rgb
    level_counts = np.array(rgb.convert("L").histogram(mask=alpha))
    # Aerial files often declare near infrared as alpha. Such a band is rarely 255, under varied colours.
    visible_count = alpha_counts[1:].sum()
    level_count = np.count_nonzero(level_counts)
    covers_image = visible_count > 0.9 * alpha_counts.sum()
    if alpha_counts[255] < 0.1 * visible_count and level_count > (1 if covers_image else 32):
        return rgb
    similarity = np.exp(-abs(_BACKGROUND_LEVELS[:, None] - np.arange(256)) / _CONTRAST_SCALE)
    level = int(_BACKGROUND_LEVELS[(similarity @ level_counts).argmin()])
    return Image.composite(rgb, Image.new("RGB", rgb.size, (level, level, level)), alpha)
