"""The frozen dataclasses that are stored or travel between packages, and the rules on them."""
