"""`--from` and `--outputs`: a part of a model as a model of its own."""
