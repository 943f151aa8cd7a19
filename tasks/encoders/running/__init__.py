"""Running a loaded model quickly on images and prompts."""
