"""Running any `bronx` command as a Kubernetes Job."""
