"""How a snapshot becomes files, and the one reader that turns those files back into values."""
