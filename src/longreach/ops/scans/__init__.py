"""The scans of Mamba-2 (`ssd`) and Mamba-1 (`selective`), and what they share: their public form
for batches, their loops for the CPU, and the ways to split a large one."""
