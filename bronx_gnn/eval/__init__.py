"""The posterior predictive, and the metrics, tables and plots made from it."""
