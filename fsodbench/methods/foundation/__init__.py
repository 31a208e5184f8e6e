"""Detection without gradient descent, on frozen DINOv2, SAM 2 and DETR."""
