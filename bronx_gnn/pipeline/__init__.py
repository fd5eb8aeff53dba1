"""The stages of a job, the launching of workers, and what each of them does."""
