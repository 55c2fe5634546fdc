"""One reader for each disk layout. All return the same scene type."""
