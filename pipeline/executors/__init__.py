"""Where parts are made: in processes on this machine, or in a Slurm job array."""
