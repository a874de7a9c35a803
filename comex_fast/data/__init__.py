"""Collections of pictures and the tasks on them, and how they are found, decoded and batched."""
