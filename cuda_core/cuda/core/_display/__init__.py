"""Objects shown to people: summaries, HTML tables and pictures."""
