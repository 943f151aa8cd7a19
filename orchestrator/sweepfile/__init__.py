"""Reading and validating a sweep file."""
