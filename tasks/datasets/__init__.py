"""Dataset formats. Each turns its entry in a sweep file into a `Manifest`."""
