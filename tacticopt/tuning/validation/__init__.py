"""Whether a build is right."""
