"""What the two scans share: their public form for batches, and the ways to split a large one."""
