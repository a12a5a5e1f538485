"""What runs outside this process: the watchdog and the engines."""
