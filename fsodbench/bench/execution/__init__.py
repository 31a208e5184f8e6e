"""Running jobs on local workers, with DDP, or on SLURM."""
