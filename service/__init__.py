"""The REST service, its store and jobs, the command line and the client."""
