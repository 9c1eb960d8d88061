"""Input shapes: from the options and the inputs to a range for each dynamic dimension."""
