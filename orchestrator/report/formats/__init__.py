"""Renders a `Document` in each output format. Every format escapes users' text, so that it cannot act as markup."""
