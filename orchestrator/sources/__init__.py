"""Where each model's embeddings of each dataset come from, and what identifies them. No torch or Ray here."""
