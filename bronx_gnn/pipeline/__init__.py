"""The stages of a job, the launching of workers, and each worker's main."""
