"""The posterior predictive, its metrics, and the tables of predictions."""
