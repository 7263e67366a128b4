"""What a deployed program runs: arrays, the driver, the launcher and `Function`."""
