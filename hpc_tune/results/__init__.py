"""What a user takes away from a run: its report, its export and its replay."""
