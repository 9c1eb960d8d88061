"""Forms: equivalent ways to write one layer, among which a search chooses by timing."""
