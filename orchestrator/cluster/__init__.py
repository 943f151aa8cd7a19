"""Running a command as a Ray job on a cluster's head, from a laptop that may come and go.

Everything passes through the dashboard's port. The job leaves its progress, and its run's folder as an archive, among
the head's logs, which the dashboard serves.
"""
