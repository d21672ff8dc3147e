"""Records of benchmark runs: their form, statistics, validity and rendering."""
