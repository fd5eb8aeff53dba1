"""Files and folders, on a disk or in S3, written so that a reader finds the old thing or the whole new one."""
