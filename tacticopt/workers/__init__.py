"""Worker processes, the jobs that they run, and the devices that they run on."""
