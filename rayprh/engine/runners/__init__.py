"""One runner per Ray primitive or library: tasks, actors, Ray Data, Ray Train and Ray Tune."""
