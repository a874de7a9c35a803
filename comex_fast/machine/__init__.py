"""What this machine offers a job: its device, its memory and the other ranks."""
