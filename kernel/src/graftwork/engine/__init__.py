"""Training: assembling a job, the step, the loop, evaluation, many processes and stopping."""
