"""What every long run shares: its folder, resuming, progress and pictures."""
