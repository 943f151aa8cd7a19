"""The project's files that an installed orch needs. In a checkout they are links to where users find them."""

from pathlib import Path

FOLDER = Path(__file__).parent
