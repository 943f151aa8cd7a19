"""Running a command as a Ray job on a cluster's head, from a laptop that may disconnect and reconnect.

All traffic goes through the Ray dashboard's port. The job writes its progress, and an archive of its run folder, into
the head's log folder, whose files the dashboard serves.
"""
