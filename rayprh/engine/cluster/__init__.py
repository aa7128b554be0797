"""Launch a cluster on AWS, resolve its address, and submit a study to it as a Ray job."""
