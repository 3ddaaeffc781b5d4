"""One entry point a job, and the command line over them."""
