"""The sharing suite: a server beside a job, under each way of sharing a GPU."""
