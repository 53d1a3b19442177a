"""A training that really ran: recording it, checking the recording, and hearing it again."""
