"""The run's local files, which go along with each save and come back on a resume. One source for each kind."""
