"""The job type, and the task that each kind of job runs."""
