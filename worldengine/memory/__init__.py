"""What a world remembers: one bounded cloud, and how it is drawn, grown and asked."""
