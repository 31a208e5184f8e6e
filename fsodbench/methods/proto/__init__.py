"""The parts that are specific to Proto R-CNN."""
