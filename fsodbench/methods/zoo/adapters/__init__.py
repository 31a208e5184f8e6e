"""Methods that run the pretrained detectors of other libraries."""
