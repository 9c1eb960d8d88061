"""Input shapes and datasets: from files, from arrays, or synthetic."""
