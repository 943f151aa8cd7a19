"""Writing a document. In each format, users' text stays text."""
