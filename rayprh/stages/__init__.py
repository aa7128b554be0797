"""Pipeline stages. Each defines `STAGE` and `compute_partitions(job, partitions, context)`."""
