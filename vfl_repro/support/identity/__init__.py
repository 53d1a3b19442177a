"""What a result depends on: code, live objects, settings, and the files that a job should leave."""
