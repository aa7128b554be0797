"""Start the workers of an embedded Ray by forking a process that has already imported their libraries.

Ray starts a new interpreter for every actor, and a run on Ray Data, Train and Tune starts about fifteen.
Importing Ray, torch and transformers takes each of them longer than a small study computes.

Ray runs `launcher.py` instead of its own worker setup script. The launcher sends its arguments,
environment and standard streams to `server.py`, which forks the worker. `control.py` starts the server.
"""
