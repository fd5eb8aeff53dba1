"""What is worked out from a trained model besides its predictions: drift, explanations, suggestions and the report."""
