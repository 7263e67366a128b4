"""What every route shares: access, limits, problems and OpenAPI."""
