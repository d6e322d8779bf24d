"""What compression costs in answers: tasks, metrics, baselines and resumable runs."""
