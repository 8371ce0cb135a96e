import numpy as np


def redness(image):
    """Red minus the mean of green and blue, where each runs from 0 to 1."""
    red, green, blue = np.asarray(image).mean((0, 1)) / 255
    return red - (green + blue) / 2
