"""Point and path queries on a `Prediction`. docs/reference/queries.md describes the method."""
