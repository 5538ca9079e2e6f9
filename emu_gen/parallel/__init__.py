"""One model on several GPUs. Rank 0 is the whole program, and the others mirror its passes."""
