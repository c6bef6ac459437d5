"""What helps a user to judge a plan: a page, a trace, flags for other software, and cluster sizes."""
