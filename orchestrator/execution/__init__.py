"""Running a plan on Ray. `startup` must start or join Ray before any other module here is imported."""
