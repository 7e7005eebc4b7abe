"""An embedding that goes on from an earlier one, whose points stay where they are."""
