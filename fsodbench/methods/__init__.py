"""The method contract, the registry, backbones, two detectors and one file per method."""
