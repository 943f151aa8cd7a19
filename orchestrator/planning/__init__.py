"""Works out which cells a sweep has and which of them are selected. Nothing here imports torch or Ray."""
