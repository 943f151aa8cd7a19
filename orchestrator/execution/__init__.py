"""Running a plan on Ray. `embedded` must start Ray before any other module here is imported."""
