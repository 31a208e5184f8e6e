"""Meta R-CNN: each region's vector times a class vector (Yan et al., 2019).

This is MMFewShot's version, which FPD extends. It has no aggregator, so the detector and its product fusion
are the whole method.
"""

from fsodbench.methods.registry import Method, register_method

register_method(Method("meta_rcnn", detector="rcnn", fusion="product"))
