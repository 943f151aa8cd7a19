"""Running a plan, on Ray or in this process. `startup` must start or join Ray before any module imports it."""
