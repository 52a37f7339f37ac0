# A Slurm job array, then a job that publishes. Needs the `slurm` extra.
name: slurm
